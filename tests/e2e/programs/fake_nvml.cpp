// Stands in for the driver's libnvidia-ml.so.1, and under a link's name for its libcuda.so.1.
//
// $FAKE_NVML_GPUS has a word for each GPU: the digits of its UUID, then `:denied` by the cgroup,
// `:old` for another model, or `:migN` with N instances. By default there is one. GPU i is on PCI
// bus i + 1. Each is 87% busy, and each process that the file $FAKE_NVML_PIDS lists holds 3 GiB.
// $FAKE_NVML_INIT is the status of nvmlInit, or `crash`. $FAKE_NVML_CALLERS is a file that gets the
// pid of each caller of it. $FAKE_CUDA_BUSES has the bus of each device that CUDA shows, as a
// digit.
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace {

constexpr int kNoPermission = 4;
constexpr int kNotFound = 6;

struct Process {
  unsigned pid;
  unsigned long long memory_bytes;
  unsigned gpu_instance;
  unsigned compute_instance;
};

struct Device {
  std::string uuid;
  std::string kind;
  unsigned number = 0;
  std::vector<Device> instances;
};

std::string variable(const char* name, const char* fallback = "") {
  const char* const value = std::getenv(name);
  return value == nullptr ? fallback : value;
}

std::vector<Device>& devices() {
  static std::vector<Device> all;
  if (!all.empty()) return all;
  std::istringstream words(variable("FAKE_NVML_GPUS", "0"));
  for (std::string word; words >> word;) {
    const std::string digits = word.substr(0, word.find(':'));
    Device gpu{"GPU-" + digits, word.substr(digits.size()), static_cast<unsigned>(all.size() + 1)};
    const unsigned instances = gpu.kind.starts_with(":mig") ? std::stoul(gpu.kind.substr(4)) : 0;
    for (unsigned number = 1; number <= instances; ++number)
      gpu.instances.push_back({"MIG-" + digits + std::to_string(number), "", number});
    all.push_back(gpu);
  }
  return all;
}

int give(const std::string& text, char* buffer, unsigned size) {
  std::snprintf(buffer, size, "%s", text.c_str());
  return 0;
}

int give(std::size_t number, unsigned* place) {
  *place = static_cast<unsigned>(number);
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() {
  std::ofstream(variable("FAKE_NVML_CALLERS"), std::ios::app) << ::getpid() << '\n';
  if (variable("FAKE_NVML_INIT") == "crash") std::raise(SIGKILL);
  return std::stoi(variable("FAKE_NVML_INIT", "0"));
}

const char* nvmlErrorString(int /*status*/) { return "Driver/library version mismatch"; }

int nvmlDeviceGetCount_v2(unsigned* count) { return give(devices().size(), count); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) {
  *device = &devices().at(index);
  return devices()[index].kind == ":denied" ? kNoPermission : 0;
}

int nvmlDeviceGetUUID(void* device, char* buffer, unsigned size) {
  return give(static_cast<Device*>(device)->uuid, buffer, size);
}

int nvmlDeviceGetName(void* device, char* buffer, unsigned size) {
  return give(static_cast<Device*>(device)->kind == ":old" ? "Old" : "New", buffer, size);
}

// The bus follows 16 bytes of text and the domain.
int nvmlDeviceGetPciInfo_v3(void* device, unsigned* fields) {
  return give(static_cast<Device*>(device)->number, &fields[5]);
}

int nvmlDeviceGetMigMode(void* device, unsigned* mode, unsigned* /*pending*/) {
  return give(static_cast<Device*>(device)->kind.starts_with(":mig") ? 1 : 0, mode);
}

int nvmlDeviceGetMaxMigDeviceCount(void* /*device*/, unsigned* count) { return give(7, count); }

int nvmlDeviceGetMigDeviceHandleByIndex(void* device, unsigned index, void** instance) {
  std::vector<Device>& instances = static_cast<Device*>(device)->instances;
  if (index >= instances.size()) return kNotFound;
  *instance = &instances[index];
  return 0;
}

int nvmlDeviceGetGpuInstanceId(void* device, unsigned* id) {
  return give(static_cast<Device*>(device)->number, id);
}

int nvmlDeviceGetComputeInstanceId(void* /*device*/, unsigned* id) { return give(0, id); }

int nvmlDeviceGetComputeRunningProcesses_v3(void* /*device*/, unsigned* count, void* processes) {
  std::ifstream pids(variable("FAKE_NVML_PIDS"));
  *count = 0;
  for (unsigned pid = 0; pids >> pid;)
    static_cast<Process*>(processes)[(*count)++] = {pid, 3ULL << 30};
  return 0;
}

int nvmlDeviceGetUtilizationRates(void* /*device*/, unsigned* rates) { return give(87, rates); }

int cuInit(unsigned /*flags*/) { return 0; }

int cuDeviceGetCount(unsigned* count) { return give(variable("FAKE_CUDA_BUSES").size(), count); }

int cuDeviceGet(unsigned* device, unsigned ordinal) { return give(ordinal, device); }

int cuDeviceGetPCIBusId(char* buffer, unsigned size, unsigned device) {
  return give("0000:0" + variable("FAKE_CUDA_BUSES").substr(device, 1) + ":00.0", buffer, size);
}
}
// NOLINTEND(readability-identifier-naming)
