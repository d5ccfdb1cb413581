# A fuzzer compiles the code under test itself, with coverage and sanitizers.
function(dtrain_fuzzer target source)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/)
  dtrain_executable(${target} ${source} ${ARGN} ${PROJECT_SOURCE_DIR}/common/dtrain/text.cpp)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/common)
  set(sanitize -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  target_compile_options(${target} PRIVATE -O1 -g ${sanitize})
  target_link_options(${target} PRIVATE ${sanitize})
endfunction()

dtrain_fuzzer(fuzz-store store_fuzzer.cpp rendezvous/store_protocol.cpp rendezvous/store_state.cpp)
