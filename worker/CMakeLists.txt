dtrain_library(dtrain_train
  dtrain/checkpoint/safetensors.cpp
  dtrain/data/dataset.cpp
  dtrain/data/generated.cpp
  dtrain/data/idx.cpp
  dtrain/data/sampler.cpp
  dtrain/distributed/backend.cpp
  dtrain/distributed/ddp.cpp
  dtrain/distributed/gloo_backend.cpp
  dtrain/distributed/group.cpp
  dtrain/metrics/evaluate.cpp
  dtrain/models/models.cpp
  dtrain/optim/optimizer.cpp
  dtrain/optim/schedule.cpp
  dtrain/runtime/crash_handler.cpp
  dtrain/runtime/fork.cpp
  dtrain/runtime/liveness.cpp
  dtrain/train/progress.cpp
  dtrain/train/reporter.cpp
  dtrain/train/trainer.cpp)
add_library(dtrain::dtrain ALIAS dtrain_train)
target_include_directories(dtrain_train PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dtrain_train
  PUBLIC dtrain_common dtrain::libtorch
  PRIVATE dtrain_contract ZLIB::ZLIB)
target_link_options(dtrain_train INTERFACE LINKER:--undefined=dtrain_fork_mark)
target_precompile_headers(dtrain_train PRIVATE precompiled.h)

# LibTorch ships ProcessGroupGloo.hpp, but not always the Gloo headers that it includes.
find_path(DTRAIN_GLOO_HEADERS gloo/rendezvous/store.h
  PATHS ${TORCH_INSTALL_PREFIX}/include ${CMAKE_CURRENT_SOURCE_DIR}/gloo_shim NO_DEFAULT_PATH)
set_source_files_properties(dtrain/distributed/gloo_backend.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${DTRAIN_GLOO_HEADERS})

# A program of ours that uses the library, and shares its precompiled header.
function(dtrain_torch_executable target)
  dtrain_executable(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE dtrain::dtrain)
  target_precompile_headers(${target} REUSE_FROM dtrain_train)
endfunction()

dtrain_torch_executable(dtrain-worker main.cpp)
target_link_libraries(dtrain-worker PRIVATE dtrain_contract)
target_link_options(dtrain-worker PRIVATE -rdynamic)  # names in the stack of a crash

dtrain_torch_executable(example-own-loop examples/own_loop.cpp)
