#include "launcher/plan/nvml.h"

#include <algorithm>
#include <array>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

// As in nvml.h, which only the CUDA toolkit has.
struct NvmlPciInfo {
  std::array<char, 16> short_address;
  unsigned domain;
  unsigned bus;
  unsigned device;
  unsigned device_id;
  unsigned subsystem_id;
  std::array<char, 32> address;
};

constexpr int kNvmlDriverNotLoaded = 9;

std::string nvml_text(const char* function, void* device) {
  std::array<char, 97> text{};
  call_nvml(function, device, text.data(), static_cast<unsigned>(text.size() - 1));
  return text.data();
}

std::vector<NvidiaGpu::Instance> instances_of(void* device, const std::string& uuid) {
  std::vector<NvidiaGpu::Instance> instances;
  unsigned places = 0;
  call_nvml("nvmlDeviceGetMaxMigDeviceCount", device, &places);
  for (unsigned place = 0; place < places; ++place) {
    void* instance = nullptr;
    if (!call_nvml("nvmlDeviceGetMigDeviceHandleByIndex", device, place, &instance)) continue;
    unsigned gpu_instance = 0;
    unsigned compute_instance = 0;
    call_nvml("nvmlDeviceGetGpuInstanceId", instance, &gpu_instance);
    call_nvml("nvmlDeviceGetComputeInstanceId", instance, &compute_instance);
    instances.push_back({nvml_text("nvmlDeviceGetUUID", instance),
                         strf("MIG-{}/{}/{}", uuid, gpu_instance, compute_instance)});
  }
  return instances;
}

NvidiaGpu describe_gpu(void* device) {
  NvidiaGpu gpu{.uuid = nvml_text("nvmlDeviceGetUUID", device),
                .model = nvml_text("nvmlDeviceGetName", device)};
  if (NvmlPciInfo pci{}; call_nvml("nvmlDeviceGetPciInfo_v3", device, &pci))
    gpu.pci_address = strf("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device);
  unsigned mode = 0;
  unsigned pending_mode = 0;
  gpu.is_divided = call_nvml("nvmlDeviceGetMigMode", device, &mode, &pending_mode) && mode != 0;
  if (gpu.is_divided) gpu.instances = instances_of(device, gpu.uuid);
  return gpu;
}

std::string nvml_error(int status) {
  const auto explain =
      reinterpret_cast<const char* (*)(int)>(::dlsym(nvml_library(), "nvmlErrorString"));
  return explain == nullptr ? strf("error {}", status) : explain(status);
}

}  // namespace

void* nvml_library() {
  static void* const kLibrary = ::dlopen("libnvidia-ml.so.1", RTLD_NOW);
  return kLibrary;
}

NvmlListing list_with_nvml() {
  if (nvml_library() == nullptr) return {};
  NvmlListing listing{.is_installed = true};
  unsigned count = 0;
  int status = call_driver(nvml_library(), "nvmlInit_v2");
  if (status == 0) status = call_driver(nvml_library(), "nvmlDeviceGetCount_v2", &count);
  // A cluster often installs the libraries on its nodes without GPUs too.
  if (status != 0 && status != kNvmlDriverNotLoaded)
    listing.problem = "NVML says: " + nvml_error(status);
  for (unsigned index = 0; index < count; ++index) {
    // The count can include devices that the cgroup denies us, and CUDA does not number those.
    if (void* device = nullptr; call_nvml("nvmlDeviceGetHandleByIndex_v2", index, &device))
      listing.gpus.push_back(describe_gpu(device));
  }
  std::ranges::stable_sort(listing.gpus, {}, &NvidiaGpu::pci_address);
  return listing;
}

std::optional<std::vector<std::string>> list_with_cuda() {
  void* const cuda = ::dlopen("libcuda.so.1", RTLD_NOW);
  if (cuda == nullptr) return std::nullopt;
  int count = 0;
  if (call_driver(cuda, "cuInit", 0U) == 0) call_driver(cuda, "cuDeviceGetCount", &count);
  std::vector<std::string> addresses;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device = 0;
    std::array<char, 33> address{};
    call_driver(cuda, "cuDeviceGet", &device, ordinal);
    call_driver(cuda, "cuDeviceGetPCIBusId", address.data(), int{address.size() - 1}, device);
    addresses.push_back(to_lower(address.data()));
  }
  return addresses;
}

}  // namespace dtrain::launch
