// Stands for cuda_device.cpp in a build without CUDA.
#include "dtrain/runtime/device.h"

namespace dtrain::detail {

std::unique_ptr<DeviceGraph> make_device_graph(const at::Generator& /*generator*/) {
  return nullptr;
}
std::shared_ptr<void> use_side_stream(c10::Device /*device*/) { return nullptr; }
std::int64_t device_memory_bytes(c10::Device /*device*/) { return 0; }

}  // namespace dtrain::detail
