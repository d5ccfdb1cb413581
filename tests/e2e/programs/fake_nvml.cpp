// Stands in for the driver's libnvidia-ml.so.1: one GPU, 87% busy, on which each process that the
// file $FAKE_NVML_PIDS lists holds 3 GiB.
#include <cstdlib>
#include <fstream>

namespace {

struct Process {
  unsigned pid;
  unsigned long long memory_bytes;
  unsigned gpu_instance;
  unsigned compute_instance;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 1;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned /*index*/, void** /*device*/) { return 0; }

int nvmlDeviceGetComputeRunningProcesses_v3(void* /*device*/, unsigned* count, void* processes) {
  std::ifstream pids(std::getenv("FAKE_NVML_PIDS"));
  *count = 0;
  for (unsigned pid = 0; pids >> pid;)
    static_cast<Process*>(processes)[(*count)++] = {pid, 3ULL << 30};
  return 0;
}

int nvmlDeviceGetUtilizationRates(void* /*device*/, unsigned* rates) {
  rates[0] = 87;
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
