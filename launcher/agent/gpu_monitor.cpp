#include "launcher/agent/gpu_monitor.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <mutex>
#include <thread>

#include "launcher/plan/nvml.h"
#include "launcher/process/process_tree.h"

namespace dtrain::launch {
namespace {

// As in nvml.h, which only the CUDA toolkit has.
struct NvmlProcess {
  unsigned pid;
  unsigned long long memory_bytes;
  unsigned gpu_instance;
  unsigned compute_instance;
};

struct NvmlUtilization {
  unsigned gpu;
  unsigned memory;
};

using Reading = std::multimap<int, GpuUse>;  // by process, once for each of its devices

Reading read_devices() {
  static const bool kIsReady = call_nvml("nvmlInit_v2");
  Reading reading;
  unsigned devices = 0;
  if (!kIsReady || !call_nvml("nvmlDeviceGetCount_v2", &devices)) return reading;
  for (unsigned index = 0; index < devices; ++index) {
    void* device = nullptr;
    std::vector<NvmlProcess> processes(1024);
    auto count = static_cast<unsigned>(processes.size());
    if (!call_nvml("nvmlDeviceGetHandleByIndex_v2", index, &device) ||
        !call_nvml("nvmlDeviceGetComputeRunningProcesses_v3", device, &count, processes.data()))
      continue;
    processes.resize(count);
    NvmlUtilization use{};
    const bool is_known = call_nvml("nvmlDeviceGetUtilizationRates", device, &use);
    for (const NvmlProcess& process : processes) {
      if (process.memory_bytes == std::numeric_limits<unsigned long long>::max()) continue;
      reading.emplace(process.pid,
                      GpuUse{static_cast<std::int64_t>(process.memory_bytes),
                             is_known ? std::optional<double>(use.gpu) : std::nullopt});
    }
  }
  return reading;
}

}  // namespace

struct GpuMonitor::Shared {
  std::atomic<bool> is_reading = false;
  std::mutex mutex;
  Reading reading;
};

GpuMonitor::GpuMonitor() : shared_(std::make_shared<Shared>()) {}

void GpuMonitor::refresh() {
  if (shared_->is_reading.exchange(true)) return;
  std::thread([shared = shared_] {
    Reading reading = read_devices();
    const std::scoped_lock lock(shared->mutex);
    shared->reading = std::move(reading);
    shared->is_reading = false;
  }).detach();
}

bool GpuMonitor::is_reading() const { return shared_->is_reading; }

std::optional<GpuUse> GpuMonitor::use_of(int pid) const {
  const std::scoped_lock lock(shared_->mutex);
  if (shared_->reading.empty() || pid == 0) return std::nullopt;
  std::vector<GpuUse> shares;
  for (const pid_t member : with_descendants({pid})) {
    for (auto [share, end] = shared_->reading.equal_range(member); share != end; ++share)
      shares.push_back(share->second);
  }
  if (shares.empty()) return std::nullopt;
  GpuUse total{0, std::ranges::max(shares, {}, &GpuUse::memory_bytes).busy_percent};
  for (const GpuUse& share : shares) total.memory_bytes += share.memory_bytes;
  return total;
}

}  // namespace dtrain::launch
