# The runtime behind a C interface, for the Python package. Like the launcher it needs only glibc,
# and it hides its own C++ library from PyTorch's.
add_library(dtrain_python MODULE native/checkpoint.cpp native/interface.cpp native/log.cpp native/session.cpp)
dtrain_compile_options(dtrain_python)
dtrain_optimise_for_size(dtrain_python)
dtrain_compile_by_folder(dtrain_python)
set_target_properties(dtrain_python PROPERTIES OUTPUT_NAME dtrain LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_link_libraries(dtrain_python PRIVATE dtrain_runtime)
target_link_options(dtrain_python PRIVATE -static-libstdc++ -static-libgcc
  LINKER:--gc-sections,--strip-debug,--as-needed,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)
foreach(target IN ITEMS dtrain_common dtrain_runtime)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
endforeach()
