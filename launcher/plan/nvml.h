#pragma once

#include <dlfcn.h>

#include <optional>
#include <string>
#include <vector>

// NVIDIA's driver libraries. They are loaded when first used, so the launcher runs without them.
namespace dtrain::launch {

inline constexpr int kNoSuchFunction = -1;

/// Calls a function of a library, which may be null. The driver's functions return 0 for success.
template <class... Arguments>
int call_driver(void* library, const char* name, Arguments... arguments) {
  void* const function = library == nullptr ? nullptr : ::dlsym(library, name);
  if (function == nullptr) return kNoSuchFunction;
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

/// Null if NVML is not installed.
void* nvml_library();

/// Returns whether the call succeeded.
template <class... Arguments>
bool call_nvml(const char* name, Arguments... arguments) {
  return call_driver(nvml_library(), name, arguments...) == 0;
}

struct NvidiaGpu {
  /// A MIG instance. It also has an older name, made of its GPU's UUID and two numbers.
  struct Instance {
    std::string uuid;
    std::string old_name;
  };

  std::string uuid;
  std::string model;
  std::string pci_address;
  bool is_divided = false;  ///< MIG is on, so only its instances can be used.
  std::vector<Instance> instances;
};

struct NvmlListing {
  std::vector<NvidiaGpu> gpus;  ///< Those that the cgroup lets this process open, in PCI order.
  bool is_installed = false;
  std::string problem;  ///< Why NVML could not start.
};

// These two start threads and keep descriptors open, so call them in a process of their own.

NvmlListing list_with_nvml();

/// The PCI address of each device that CUDA shows this process. Nothing without CUDA's driver.
std::optional<std::vector<std::string>> list_with_cuda();

}  // namespace dtrain::launch
