# The parts of the library that need no LibTorch: file formats.
dtrain_library(dtrain_formats
  dtrain/formats/array_files.cpp
  dtrain/formats/bmp.cpp
  dtrain/formats/csv.cpp
  dtrain/formats/numbers.cpp
  dtrain/formats/image.cpp
  dtrain/formats/tiff.cpp)
target_include_directories(dtrain_formats PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(dtrain_formats
  PUBLIC dtrain_common PRIVATE $<BUILD_INTERFACE:Boost::headers> ZLIB::ZLIB PNG::PNG libjpeg-turbo::turbojpeg TIFF::TIFF
  WebP::webpdemux)
dtrain_compile_by_folder(dtrain_formats)
if(NOT DTRAIN_BUILD_WORKER)
  return()
endif()

dtrain_library(dtrain_train)
add_library(dtrain::dtrain ALIAS dtrain_train)
set_target_properties(dtrain_train PROPERTIES EXPORT_NAME dtrain)
target_link_libraries(dtrain_train PUBLIC dtrain_formats LibTorch::LibTorch PRIVATE dtrain_runtime ZLIB::ZLIB ${CMAKE_DL_LIBS})
target_link_options(dtrain_train INTERFACE LINKER:--undefined=dtrain_fork_mark)
target_precompile_headers(dtrain_train PRIVATE precompiled.h)

function(dtrain_add_folder folder)
  list(TRANSFORM ARGN REPLACE .+ dtrain/${folder}/\\0.cpp)
  target_sources(dtrain_train PRIVATE ${ARGN})
endfunction()

dtrain_add_folder(checkpoint checkpointer loss_watch safetensors saved_state session_state state_dict training_state)
dtrain_add_folder(data arrays cifar10 dataset description fingerprint generated idx image_folder loader npy parts sampler table
  task_data tokens transform)
dtrain_add_folder(distributed backend collectives ddp gradient_reducer group sharded_reducer shards shared_memory_backend shared_memory_setup)
dtrain_add_folder(metrics evaluate metric)
dtrain_add_folder(models gpt layer_stack models resnet torchscript vit)
dtrain_add_folder(nn batch_norm momentum_teacher norm_passes products self_distillation sync_batch_norm transformer
  winograd)
dtrain_add_folder(optim mixed_precision optimizer schedule state zero)
dtrain_add_folder(runtime crash_handler fork rank_main threads)
dtrain_add_folder(tasks classification distillation language_modelling regression task)
dtrain_add_folder(train data_guard folds learner predictions progress replayed_step reporter saved_model settings
  torchscript_source trained_model trainer)
dtrain_compile_by_folder(dtrain_train)

# Inner loops. Without contraction, every instruction set rounds alike.
set(kernels dtrain/nn/norm_kernels.cpp dtrain/nn/transformer_kernels.cpp dtrain/nn/winograd_kernels.cpp
  dtrain/shared_memory/algorithms.cpp dtrain/shared_memory/reduce.cpp dtrain/shared_memory/segment.cpp)
target_sources(dtrain_train PRIVATE ${kernels})
set_source_files_properties(${kernels} PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-trapping-math")

# LibTorch ships ProcessGroupGloo.hpp, but not always the Gloo headers that it includes.
find_path(DTRAIN_GLOO_HEADERS gloo/rendezvous/store.h
  PATHS ${LibTorch_INCLUDE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/gloo_shim NO_DEFAULT_PATH)
target_sources(dtrain_train PRIVATE dtrain/distributed/gloo_backend.cpp)
set_source_files_properties(dtrain/distributed/gloo_backend.cpp PROPERTIES INCLUDE_DIRECTORIES ${DTRAIN_GLOO_HEADERS})

include(Nccl.cmake)
if(DTRAIN_NCCL_HEADERS)
  set(cuda_sources dtrain/distributed/nccl_backend.cpp dtrain/runtime/cuda_device.cpp)
  target_sources(dtrain_train PRIVATE ${cuda_sources})
  set_source_files_properties(${cuda_sources} PROPERTIES
    SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "${DTRAIN_NCCL_HEADERS}")
else()
  dtrain_add_folder(distributed no_nccl)
  dtrain_add_folder(runtime no_cuda)
  set_source_files_properties(dtrain/distributed/no_nccl.cpp PROPERTIES UNITY_GROUP distributed)
  set_source_files_properties(dtrain/runtime/no_cuda.cpp PROPERTIES UNITY_GROUP runtime)
endif()

# Parallel is apart, because it brings the whole supervisor with it.
dtrain_library(dtrain_parallel dtrain/parallel.cpp)
add_library(dtrain::parallel ALIAS dtrain_parallel)
set_target_properties(dtrain_parallel PROPERTIES EXPORT_NAME parallel)
target_link_libraries(dtrain_parallel PUBLIC dtrain_train PRIVATE dtrain_launcher)

# A program of ours that uses the library, and shares its precompiled header.
function(dtrain_torch_executable target)
  dtrain_executable(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE dtrain::dtrain)
  target_precompile_headers(${target} REUSE_FROM dtrain_train)
endfunction()

dtrain_torch_executable(dtrain-worker arguments.cpp main.cpp probe.cpp)
set_source_files_properties(arguments.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
target_compile_definitions(dtrain-worker PRIVATE DTRAIN_VERSION="${PROJECT_VERSION}" DTRAIN_HAS_NCCL=$<BOOL:${DTRAIN_NCCL_HEADERS}>)
target_link_libraries(dtrain-worker PRIVATE dtrain_runtime CLI11::CLI11)
target_link_options(dtrain-worker PRIVATE -rdynamic)  # names in the stack of a crash

if(DTRAIN_BUILD_TESTS)
  add_subdirectory(examples)
endif()
