find_package(GTest CONFIG REQUIRED)

# Optimising GoogleTest's macros would double the build time and gain nothing.
set(unoptimised -O0)

dtrain_executable(unit-tests
  unit/agent_test.cpp
  unit/arguments_test.cpp
  unit/blame_test.cpp
  unit/canvas_test.cpp
  unit/check_in_test.cpp
  unit/checkpoint_test.cpp
  unit/checks_test.cpp
  unit/collectives_test.cpp
  unit/config_test.cpp
  unit/frameworks_test.cpp
  unit/horovod_store_test.cpp
  unit/hosts_test.cpp
  unit/keeper_test.cpp
  unit/launch_syntax_test.cpp
  unit/ledger_test.cpp
  unit/line_merger_test.cpp
  unit/rendezvous_test.cpp
  unit/member_test.cpp
  unit/numa_test.cpp
  unit/observe_test.cpp
  unit/ownership_test.cpp
  unit/pmi_test.cpp
  unit/rank_plan_test.cpp
  unit/handshake_test.cpp
  unit/settings_test.cpp
  unit/simulation/simulation_test.cpp
  unit/snapshot_test.cpp
  unit/store_protocol_test.cpp
  unit/store_server_test.cpp
  unit/store_state_test.cpp
  unit/supervisor_test.cpp
  unit/text_test.cpp
  unit/tree_test.cpp
  unit/watchdog_test.cpp
  unit/wire_test.cpp
  unit/copy_test.cpp)
target_link_libraries(unit-tests PRIVATE dtrain_policy dtrain_store GTest::gmock_main)
target_compile_definitions(unit-tests PRIVATE DTRAIN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_options(unit-tests PRIVATE ${unoptimised})
target_precompile_headers(unit-tests PRIVATE <gmock/gmock.h> <format> <filesystem> <random>)
set_target_properties(unit-tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 7)
# The simulation takes seven times as long without this.
set_source_files_properties(unit/simulation/simulation_test.cpp PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
add_test(NAME unit COMMAND unit-tests --gtest_brief=1)

dtrain_executable(store-load ${PROJECT_SOURCE_DIR}/scripts/benchmarks/store_load.cpp)
target_link_libraries(store-load PRIVATE dtrain_store)
dtrain_executable(many-ranks ${PROJECT_SOURCE_DIR}/scripts/benchmarks/many_ranks.cpp)
target_link_libraries(many-ranks PRIVATE dtrain_runtime)

foreach(kind IN ITEMS bucket slow failing stalling)
  add_library(${kind}-disk MODULE e2e/programs/${kind}_disk.cpp)
  dtrain_compile_options(${kind}-disk)
  target_link_libraries(${kind}-disk PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(${kind}-disk PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endforeach()

add_library(fake-nvml MODULE e2e/programs/fake_nvml.cpp)
dtrain_compile_options(fake-nvml)
set_target_properties(fake-nvml PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/fake-nvml)

if(DTRAIN_BUILD_WORKER)
  dtrain_torch_executable(library-tests
    worker/batch_norm_test.cpp
    worker/checkpointer_test.cpp
    worker/csv_test.cpp
    worker/data_test.cpp
    worker/ddp_test.cpp
    worker/group_test.cpp
    worker/kernels_test.cpp
    worker/loader_test.cpp
    worker/metric_test.cpp
    worker/optimizer_test.cpp
    worker/shared_memory_test.cpp
    worker/step_test.cpp
    worker/tcp_store_client_test.cpp
    worker/teacher_test.cpp
    worker/training_parts_test.cpp)
  target_link_libraries(library-tests PRIVATE dtrain_runtime GTest::gmock_main)
  set_target_properties(library-tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 5)

  dtrain_torch_executable(parallel-program worker/parallel_program.cpp)
  target_link_libraries(parallel-program PRIVATE dtrain::parallel)
  dtrain_torch_executable(all-reduce-load ${PROJECT_SOURCE_DIR}/scripts/benchmarks/all_reduce_load.cpp)
  dtrain_torch_executable(checkpoint-load ${PROJECT_SOURCE_DIR}/scripts/benchmarks/checkpoint_load.cpp)

  # Every rank runs every test, so the tests are free to use collectives.
  add_test(NAME library-alone COMMAND library-tests --gtest_brief=1 --gtest_filter=-TcpStoreClient.*)
  add_test(NAME library-on-3-ranks
    COMMAND dtrain launch --nproc-per-node 3 --no-python $<TARGET_FILE:library-tests> --gtest_brief=1)
  add_test(NAME shared-memory-on-8-ranks
    COMMAND dtrain launch --nproc-per-node 8 --start-method fork --no-python $<TARGET_FILE:library-tests>
            --gtest_brief=1 --gtest_filter=SharedMemory.*)
  set_tests_properties(library-alone library-on-3-ranks shared-memory-on-8-ranks PROPERTIES TIMEOUT 300)
endif()
