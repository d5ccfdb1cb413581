# Copies the shared libraries that `worker` loads, but for glibc's, into lib/dtrain.
cmake_policy(VERSION 3.25)
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${worker} RESOLVED_DEPENDENCIES_VAR libraries
  UNRESOLVED_DEPENDENCIES_VAR from_the_driver CONFLICTING_DEPENDENCIES_PREFIX conflicts DIRECTORIES ${libtorch}
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|util|cuda)\\.so")
foreach(name IN LISTS conflicts_FILENAMES)
  list(GET conflicts_${name} 0 first)
  list(APPEND libraries ${first})
endforeach()

# MKL opens the kernels for the CPU at hand by name.
file(GLOB kernels ${libtorch}/libmkl_def.so.* ${libtorch}/libmkl_avx*.so.* ${libtorch}/libmkl_mc*.so.* ${libtorch}/libmkl_vml_*.so.*)
set(target "${CMAKE_INSTALL_PREFIX}/lib/dtrain")
file(INSTALL ${libraries} ${kernels} DESTINATION ${target} FOLLOW_SYMLINK_CHAIN USE_SOURCE_PERMISSIONS MESSAGE_NEVER)

# Only the bundle, so that it cannot get mixed with other versions at the place where it was built.
set(installed "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/bin/dtrain-worker")
if(EXISTS ${installed})
  file(RPATH_SET FILE ${installed} NEW_RPATH "$ORIGIN/../lib/dtrain")
endif()
