#include "probe.h"

#include <chrono>
#include <cstdlib>

#include <ATen/Context.h>
#include <torch/version.h>

#include "dtrain/distributed/group.h"
#include "dtrain/files.h"
#include "dtrain/log/logger.h"
#include "dtrain/text.h"
#include "runtime/rank/environment.h"

namespace dtrain {

int probe() {
  const bool speaks = RankEnvironment::from(current_environment()).local_rank == 0;
  const auto tell = [speaks](const std::string& finding) {
    if (speaks) detail::write_info(finding);
  };
  const auto gpus = static_cast<std::int64_t>(at::getNumGPUs());
  tell(strf("ok\tLibTorch {}.{}.{} with shared memory, gloo{}", TORCH_VERSION_MAJOR,
            TORCH_VERSION_MINOR, TORCH_VERSION_PATCH,
            DTRAIN_HAS_NCCL ? strf(" and nccl; it sees {}", count_of(gpus, "GPU"))
                            : "; built for the CPU only"));
  if (gpus == 0 && !list_directory("/proc/driver/nvidia/gpus").empty()) {
    tell(strf("warning\tthe worker cannot use this machine's GPUs\t{}",
              DTRAIN_HAS_NCCL ? "check CUDA_VISIBLE_DEVICES, and that the driver is new enough"
                              : "build it with scripts/build-cuda"));
  }

  const Group group = Group::from_environment({.timeout = std::chrono::seconds(60)});
  const at::Tensor ones = at::ones({1 << 18}, group.device());
  group.barrier();
  const auto began = std::chrono::steady_clock::now();
  group.all_reduce(ones);
  const bool is_right = ones.eq(group.size()).all().item<bool>();
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - began;
  if (!is_right) throw std::runtime_error("an all-reduce gave a wrong sum");
  tell(strf("ok\tall-reduce of 1 MiB on {} over {}: {:.1f} ms", count_of(group.size(), "rank"),
            group.backend_name(), time.count()));
  group.barrier();
  return EXIT_SUCCESS;
}

}  // namespace dtrain
