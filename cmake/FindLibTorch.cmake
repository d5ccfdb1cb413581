# Finds LibTorch: in CMAKE_PREFIX_PATH, as conda and the official archives have it, or inside the
# torch package of the Python that LibTorch_PYTHON names. Defines
#
#   LibTorch::LibTorch   its CPU libraries, and its CUDA libraries if it has them
#   LibTorch_INCLUDE_DIR, LibTorch_VERSION, LibTorch_CUDA_LIBRARY
#
# PyTorch's own TorchConfig.cmake is not used: for a CUDA build it demands nvcc and every library's
# headers, which a pip torch lacks and which we do not need.
set(LibTorch_PYTHON "" CACHE FILEPATH "A Python whose torch package holds the LibTorch to use")
if(LibTorch_PYTHON)
  execute_process(
    COMMAND ${LibTorch_PYTHON} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE LibTorch_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${LibTorch_PYTHON} has no torch package; install it with pip")
  endif()
endif()
if(LibTorch_ROOT)
  set(only_there PATHS ${LibTorch_ROOT} PATH_SUFFIXES include lib NO_DEFAULT_PATH)
endif()

set(version_header torch/headeronly/version.h)
find_path(LibTorch_INCLUDE_DIR ${version_header} ${only_there})
find_library(LibTorch_CPU_LIBRARY torch_cpu ${only_there})
if(LibTorch_INCLUDE_DIR)
  file(STRINGS ${LibTorch_INCLUDE_DIR}/${version_header} version_lines REGEX "define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
  list(JOIN version_parts . LibTorch_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_CPU_LIBRARY LibTorch_INCLUDE_DIR VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "add its folder to CMAKE_PREFIX_PATH, or set LibTorch_PYTHON to a Python that has torch")
if(NOT LibTorch_FOUND OR TARGET LibTorch::LibTorch)
  return()
endif()

cmake_path(GET LibTorch_CPU_LIBRARY PARENT_PATH LibTorch_LIBRARY_DIR)
find_library(LibTorch_CUDA_LIBRARY torch_cuda PATHS ${LibTorch_LIBRARY_DIR} NO_DEFAULT_PATH)
add_library(LibTorch::LibTorch INTERFACE IMPORTED GLOBAL)
target_include_directories(LibTorch::LibTorch INTERFACE
  ${LibTorch_INCLUDE_DIR} ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)
target_compile_definitions(LibTorch::LibTorch INTERFACE USE_DISTRIBUTED)
target_link_libraries(LibTorch::LibTorch INTERFACE ${LibTorch_CPU_LIBRARY} ${LibTorch_LIBRARY_DIR}/libc10.so)
# The libraries that these need in turn are found through their own run paths, by the loader.
target_link_options(LibTorch::LibTorch INTERFACE LINKER:--allow-shlib-undefined)
if(LibTorch_CUDA_LIBRARY)
  # It registers its kernels when it is loaded, so it must stay even if no symbol of it is used.
  target_link_libraries(LibTorch::LibTorch INTERFACE
    -Wl,--push-state,--no-as-needed ${LibTorch_CUDA_LIBRARY} -Wl,--pop-state
    ${LibTorch_LIBRARY_DIR}/libc10_cuda.so)
endif()
