# The code under test must report its coverage to libFuzzer.
foreach(library IN ITEMS dtrain_common dtrain_runtime dtrain_store dtrain_formats)
  target_compile_options(${library} PRIVATE -fsanitize=fuzzer-no-link)
endforeach()
set_property(SOURCE ${PROJECT_SOURCE_DIR}/launcher/plan/hosts.cpp ${PROJECT_SOURCE_DIR}/launcher/plan/hostlist.cpp
  TARGET_DIRECTORY dtrain_policy APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)

foreach(name IN ITEMS bmp config csv horovod hostfile idx manifest npy pmi safetensors store)
  dtrain_executable(fuzz-${name} ${name}_fuzzer.cpp)
  target_link_libraries(fuzz-${name} PRIVATE dtrain_policy dtrain_store dtrain_formats)
  target_compile_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
  target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
endforeach()
