#pragma once

#include <sys/types.h>
#include <unistd.h>

#include "dtrain/text.h"

namespace dtrain {

/// LLVM's and Intel's OpenMP runtimes, one of which most builds of PyTorch load, keep a file in
/// shared memory for each process, and remove it only at an orderly exit.
inline void remove_openmp_registration(pid_t pid) {
  ::unlink(strf("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", pid, ::getuid()).c_str());
}

}  // namespace dtrain
