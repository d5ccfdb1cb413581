# Sets DTRAIN_NCCL_HEADERS to the flags that find the headers of CUDA and NCCL, if LibTorch has CUDA.
# They may be in a conda prefix, in the nvidia packages beside a pip torch, or in a CUDA toolkit.
set(DTRAIN_NCCL_HEADERS "")
if(NOT LibTorch_CUDA_LIBRARY)
  return()
endif()

file(GLOB places ${LibTorch_INCLUDE_DIR}/../targets/*/include ${LibTorch_INCLUDE_DIR}/../../nvidia/*/include)
foreach(header IN ITEMS cuda_runtime.h crt/host_config.h nv/target cusparse.h cublas_v2.h cusolverDn.h nccl.h)
  string(MAKE_C_IDENTIFIER DTRAIN_${header} variable)
  find_path(${variable} ${header} HINTS ${places} ${LibTorch_INCLUDE_DIR} ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES include)
  if(NOT ${variable})
    message(WARNING "LibTorch has CUDA, but there is no ${header}, so dtrain will train on the CPU only. Set CUDA_HOME to a CUDA toolkit.")
    set(DTRAIN_NCCL_HEADERS "")
    return()
  endif()
  list(APPEND DTRAIN_NCCL_HEADERS -isystem${${variable}})
endforeach()
list(REMOVE_DUPLICATES DTRAIN_NCCL_HEADERS)
list(REMOVE_ITEM DTRAIN_NCCL_HEADERS -isystem/usr/include)

# LibTorch 2.16 has only the back end's successor. __has_include could find another LibTorch's header.
if(NOT EXISTS ${LibTorch_INCLUDE_DIR}/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp)
  list(APPEND DTRAIN_NCCL_HEADERS -DDTRAIN_NCCL2)
endif()
