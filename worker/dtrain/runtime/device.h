#pragma once

#include <functional>
#include <memory>

#include <ATen/core/Generator.h>

// What only a GPU offers. From cuda_device.cpp, or from no_cuda.cpp in a build without CUDA.
namespace dtrain::detail {

/// Work that is recorded once, and then repeated on the same memory without the host.
class DeviceGraph {
 public:
  virtual ~DeviceGraph() = default;

  /// Records what `work` asks of the device, without doing it. Throws if it cannot.
  virtual void capture(const std::function<void()>& work) = 0;
  virtual void replay() = 0;
};

/// For a GPU, whose random numbers may come from `generator` or the default one; else null.
std::unique_ptr<DeviceGraph> make_device_graph(const at::Generator& generator);

/// While the result lives, this thread's work for a GPU goes to a stream that can be captured.
std::shared_ptr<void> use_side_stream(c10::Device device);

/// 0 for the CPU.
std::int64_t device_memory_bytes(c10::Device device);

}  // namespace dtrain::detail
