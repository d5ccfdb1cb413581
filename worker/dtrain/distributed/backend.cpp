#include "dtrain/distributed/backend.h"

#include <unistd.h>

#include "dtrain/error.h"
#include "dtrain/files.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

using BackendType = c10d::ProcessGroup::BackendType;

// Ranks that chose differently would wait for each other until the timeout.
bool every_rank_has_a_gpu(const BackendRequest& request) {
  c10d::Store& store = *request.store;
  const int gpus = count_gpus();
  if (request.self.local_rank >= gpus) store.add("without_gpu", 1);
  if (store.add("counted", 1) == request.size()) store.set("all_counted", std::string("yes"));
  store.wait({"all_counted"});
  const std::int64_t without = store.add("without_gpu", 0);
  if (without > 0 && gpus > 0 && request.rank == 0) {
    std::ignore = write_all(STDERR_FILENO,
                            strf("dtrain: {} of {} would have no GPU, so all train on the CPU\n",
                                 without, count_of(request.size(), "rank")));
  }
  return without == 0;
}

}  // namespace

void check_available(Backend wanted, const RankEnvironment& self) {
  if (wanted != Backend::kNccl) return;
  if (!is_built_with_nccl()) {
    throw InputError(
        "the nccl back end needs a GPU, and this build of dtrain is for the CPU only; set "
        "ddp.backend to auto, or build with scripts/build-cuda");
  }
  if (const int gpus = count_gpus(); self.local_rank >= gpus) {
    throw InputError(
        strf("the nccl back end needs a GPU for each of this node's {}, but finds {}; "
             "start fewer ranks, or set ddp.backend to auto",
             count_of(self.local_world_size, "rank"), count_of(gpus, "GPU")));
  }
}

BackendChoice choose_backend(Backend wanted, const BackendRequest& request) {
  if (wanted == Backend::kGloo) return {c10::kCPU, BackendType::GLOO, connect_gloo};
  if (wanted == Backend::kAuto && !every_rank_has_a_gpu(request)) return backend_for(c10::kCPU);
  return backend_for({c10::kCUDA, static_cast<c10::DeviceIndex>(request.self.local_rank)});
}

BackendChoice backend_for(c10::Device device) {
  if (device.is_cpu()) return {device, BackendType::CUSTOM, connect_shared_memory};
  if (!device.has_index()) device.set_index(0);
  if (!device.is_cuda() || device.index() >= count_gpus()) {
    throw InputError(strf("there is no device {} to train on; this build and machine have {}",
                          device.str(), count_of(count_gpus(), "GPU")));
  }
  return {device, BackendType::NCCL, connect_nccl};
}

}  // namespace dtrain::detail
