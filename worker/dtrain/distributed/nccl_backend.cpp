// The only file that sees the headers of NCCL.
#ifndef USE_C10D_NCCL
#define USE_C10D_NCCL
#endif

#include <c10/cuda/CUDAFunctions.h>
#ifdef DTRAIN_NCCL2
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#endif

#include "dtrain/distributed/backend.h"

namespace dtrain::detail {

bool is_built_with_nccl() { return true; }
int count_gpus() { return c10::cuda::device_count(); }

BackendPtr connect_nccl(const BackendRequest& request) {
  c10::cuda::set_device(request.device.index());
  const auto options = Nccl::Options::create();
  options->timeout = request.timeout;
  options->global_ranks_in_group.assign(request.job_ranks.begin(), request.job_ranks.end());
  return c10::make_intrusive<Nccl>(request.store, request.rank, request.size(), options);
}

}  // namespace dtrain::detail
