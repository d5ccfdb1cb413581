// Stands for nccl_backend.cpp in a build without CUDA.
#include "dtrain/distributed/backend.h"

namespace dtrain::detail {

bool is_built_with_nccl() { return false; }
int count_gpus() { return 0; }

BackendPtr connect_nccl(const BackendRequest& /*request*/) {
  throw std::logic_error("NCCL was chosen in a build without it");
}

}  // namespace dtrain::detail
