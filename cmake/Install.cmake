# Components: `launcher`, `worker` and `library`, and `runtime`, which is installed only when it is
# asked for. That one is LibTorch and all else that the worker loads, for a tree that stands alone.
set(programs bin)
if(SKBUILD)
  set(programs ${SKBUILD_SCRIPTS_DIR})
endif()

install(TARGETS dtrain DESTINATION ${programs} COMPONENT launcher)
# conda's compiler writes its own prefix into every program, and this one is to be copied anywhere.
install(CODE "
  set(program \"${programs}/dtrain\")
  cmake_path(ABSOLUTE_PATH program BASE_DIRECTORY \"\${CMAKE_INSTALL_PREFIX}\")
  file(RPATH_REMOVE FILE \"\$ENV{DESTDIR}\${program}\")" COMPONENT launcher)
if(SKBUILD)
  install(TARGETS dtrain_python DESTINATION dtrain COMPONENT python)
  install(CODE "file(RPATH_REMOVE FILE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/dtrain/libdtrain.so\")" COMPONENT python)
endif()
if(NOT DTRAIN_BUILD_WORKER)
  return()
endif()

# A bundled runtime comes first, and else the libraries that it was built with.
set_target_properties(dtrain-worker PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/dtrain;${LibTorch_LIBRARY_DIR}" INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS dtrain-worker DESTINATION bin COMPONENT worker)
install(DIRECTORY configs docs DESTINATION share/dtrain COMPONENT worker)
install(FILES LICENSE README.md DESTINATION share/dtrain COMPONENT worker)

install(TARGETS dtrain_train dtrain_parallel dtrain_formats dtrain_common dtrain_runtime dtrain_launcher dtrain_policy dtrain_store dtrain_asio
  EXPORT dtrain DESTINATION lib COMPONENT library)
install(DIRECTORY common/dtrain worker/dtrain DESTINATION include COMPONENT library FILES_MATCHING PATTERN *.h)
install(EXPORT dtrain NAMESPACE dtrain:: FILE dtrainTargets.cmake DESTINATION lib/cmake/dtrain COMPONENT library)
include(CMakePackageConfigHelpers)
configure_file(cmake/dtrainConfig.cmake.in dtrainConfig.cmake @ONLY)
write_basic_package_version_file(dtrainConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/dtrainConfig.cmake ${PROJECT_BINARY_DIR}/dtrainConfigVersion.cmake cmake/FindLibTorch.cmake
  DESTINATION lib/cmake/dtrain COMPONENT library)

install(CODE "set(worker \"$<TARGET_FILE:dtrain-worker>\")\nset(libtorch \"${LibTorch_LIBRARY_DIR}\")" COMPONENT runtime EXCLUDE_FROM_ALL)
install(SCRIPT cmake/BundleRuntime.cmake COMPONENT runtime EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME dtrain-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR};dtrain;ALL;/;${PROJECT_BINARY_DIR};dtrain;runtime;/")
set(CPACK_ARCHIVE_COMPRESSION_LEVEL 1)
include(CPack)
