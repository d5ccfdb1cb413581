#include "dtrain/distributed/backend.h"

#include "dtrain/error.h"

namespace dtrain::detail {

BackendChoice choose_backend(Backend wanted) {
  if (wanted == Backend::kNccl) {
    throw InputError(
        "the nccl back end needs a GPU, and this build of dtrain trains on the CPU only; set "
        "ddp.backend to auto or gloo");
  }
  return {"gloo", c10::kCPU, c10d::ProcessGroup::BackendType::GLOO, connect_gloo};
}

}  // namespace dtrain::detail
