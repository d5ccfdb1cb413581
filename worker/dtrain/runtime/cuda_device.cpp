#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAStream.h>

#include "dtrain/runtime/device.h"

namespace dtrain::detail {
namespace {

// Later releases of LibTorch find the generators themselves.
template <class Graph>
void make_known(Graph& graph, const at::Generator& generator) {
  if constexpr (requires { graph.register_generator_state(generator); })
    graph.register_generator_state(generator);
}

class CudaGraph final : public DeviceGraph {
 public:
  explicit CudaGraph(at::Generator generator) : generator_(std::move(generator)) {}

  void capture(const std::function<void()>& work) override {
    c10::cuda::device_synchronize();
    c10::cuda::CUDACachingAllocator::emptyCache();  // the graph gets memory of its own
    make_known(graph_, generator_);
    // NCCL's watchdog and the loader's workers go on calling CUDA from their threads.
    graph_.capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
    std::exception_ptr failure;
    try {
      work();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    try {
      graph_.capture_end();
    } catch (const std::exception&) {
      if (!failure) throw;
    }
    if (failure) std::rethrow_exception(failure);
  }

  void replay() override { graph_.replay(); }

 private:
  at::Generator generator_;
  at::cuda::CUDAGraph graph_;
};

void switch_to(c10::cuda::CUDAStream stream) {
  c10::cuda::getCurrentCUDAStream(stream.device_index()).synchronize();
  c10::cuda::setCurrentCUDAStream(stream);
}

}  // namespace

std::unique_ptr<DeviceGraph> make_device_graph(const at::Generator& generator) {
  return generator.device().is_cuda() ? std::make_unique<CudaGraph>(generator) : nullptr;
}

std::shared_ptr<void> use_side_stream(c10::Device device) {
  if (!device.is_cuda()) return nullptr;
  const c10::cuda::CUDAStream before = c10::cuda::getCurrentCUDAStream(device.index());
  switch_to(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device.index()));
  return {nullptr, [before](void*) {
            // After a fault, waiting for the device would throw again.
            std::uncaught_exceptions() > 0 ? c10::cuda::setCurrentCUDAStream(before)
                                           : switch_to(before);
          }};
}

std::int64_t device_memory_bytes(c10::Device device) {
  if (!device.is_cuda()) return 0;
  return static_cast<std::int64_t>(at::cuda::getDeviceProperties(device.index())->totalGlobalMem);
}

}  // namespace dtrain::detail
