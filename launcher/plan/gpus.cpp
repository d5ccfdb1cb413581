#include "launcher/plan/gpus.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <functional>

#include "dtrain/files.h"
#include "dtrain/text.h"
#include "launcher/plan/nvml.h"
#include "runtime/ipc/inbox.h"
#include "runtime/ipc/sockets.h"

namespace dtrain::launch {
namespace {

constexpr const char* kCudaDevices = "CUDA_VISIBLE_DEVICES";
constexpr const char* kCudaOrder = "CUDA_DEVICE_ORDER";
constexpr const char* kRocmDevices = "ROCR_VISIBLE_DEVICES";
// Without its persistence daemon, the driver takes seconds to wake each GPU.
constexpr int kDriverPatienceSeconds = 120;

struct Device {
  std::vector<std::string> names;
  std::string pci_address;
  bool is_instance = false;

  bool operator==(const Device&) const = default;
};

bool is_a_name(std::string_view entry) {
  return entry.starts_with("GPU-") || entry.starts_with("MIG-");
}

/// CUDA compares only a UUID's 32 digits. It minds neither their case nor the dashes, nor which of
/// the two prefixes they have.
std::string digits_of(std::string_view name) {
  if (!is_a_name(name)) return "";
  const std::string digits = to_lower(replace_all(std::string(name.substr(4)), "-", ""));
  return name.starts_with("MIG-GPU-") ? digits : digits.substr(0, 32);
}

/// The one device that has a name which begins so.
const Device* find_by_name(const std::vector<Device>& devices, std::string_view start) {
  const std::string wanted = digits_of(start);
  const auto matches = [&](const Device& device) {
    return std::ranges::any_of(
        device.names, [&](const auto& name) { return digits_of(name).starts_with(wanted); });
  };
  if (wanted.empty() || std::ranges::count_if(devices, matches) != 1) return nullptr;
  return &*std::ranges::find_if(devices, matches);
}

const Device* find_by_number(const std::vector<Device>& devices, const std::string& entry) {
  char* end = nullptr;
  const unsigned long number = std::strtoul(entry.c_str(), &end, 10);
  return end != entry.c_str() && number < devices.size() ? &devices[number] : nullptr;
}

/// Reads a list of devices as CUDA does. It ends before an entry that means no device, and a device
/// that comes twice voids it. Except in ROCm's, the first entry decides between numbers and names.
std::vector<Device> apply_list(const Environment& environment, const char* variable,
                               const std::vector<Device>& numbered,
                               const std::vector<Device>& named) {
  if (!environment.contains(variable)) return numbered;
  const std::string& list = environment.at(variable);
  const bool may_mix = std::string_view(variable) == kRocmDevices;
  std::vector<Device> chosen;
  for (const std::string& entry : split(list, ',')) {
    const Device* const device = is_a_name(may_mix ? entry : list)
                                     ? find_by_name(named, trim(entry))
                                     : find_by_number(numbered, entry);
    if (device == nullptr) break;
    if (std::ranges::count(chosen, *device) > 0) return {};
    chosen.push_back(*device);
  }
  return chosen;
}

VisibleGpus addresses_of(const std::vector<Device>& devices) {
  VisibleGpus gpus;
  for (const Device& device : devices) gpus.pci_addresses.push_back(device.pci_address);
  return gpus;
}

std::vector<Device> choose_nvidia_devices(const std::vector<NvidiaGpu>& gpus,
                                          const Environment& environment) {
  std::vector<Device> numbered;
  std::vector<Device> named;
  for (const NvidiaGpu& gpu : gpus) {
    const std::size_t first = named.size();
    if (!gpu.is_divided) named.push_back({{}, gpu.pci_address});
    for (const auto& [uuid, old_name] : gpu.instances)
      named.push_back({{uuid, old_name}, gpu.pci_address, /*is_instance=*/true});
    if (named.size() == first) continue;
    // The number and the name of a divided GPU stand for its first instance.
    named[first].names.push_back(gpu.uuid);
    numbered.push_back(named[first]);
  }
  return apply_list(environment, kCudaDevices, numbered, named);
}

/// NVML cannot tell which of several models CUDA takes to be the fastest, and so numbers first, nor
/// how many MIG instances this driver shows to one process.
bool only_cuda_knows(const NvmlListing& listing, const Environment& environment, DeviceList list) {
  if (!listing.is_installed) return true;
  if (std::ranges::any_of(listing.gpus, &NvidiaGpu::is_divided)) return list == DeviceList::kShared;
  const auto is_another_model = [&](const auto& gpu) { return gpu.model != listing.gpus[0].model; };
  return std::ranges::any_of(listing.gpus, is_another_model) &&
         value_of(environment, kCudaOrder) != "PCI_BUS_ID";
}

VisibleGpus find_nvidia_gpus(const Environment& environment, DeviceList list) {
  for (const char* name : {kCudaDevices, kCudaOrder})
    environment.contains(name) ? ::setenv(name, environment.at(name).c_str(), 1) : ::unsetenv(name);
  const NvmlListing listing = list_with_nvml();
  if (!listing.problem.empty()) return {.problem = listing.problem};
  if (only_cuda_knows(listing, environment, list)) {
    if (auto addresses = list_with_cuda()) return {std::move(*addresses)};
  }
  std::vector<Device> devices = choose_nvidia_devices(listing.gpus, environment);
  // Every driver with MIG shows a process at least its first instance, and older ones nothing else.
  const auto instance = std::ranges::find_if(devices, &Device::is_instance);
  if (instance != devices.end() && list == DeviceList::kShared) return addresses_of({*instance});
  return addresses_of(devices);
}

/// The driver's threads and descriptors would spoil the keeper's fork, and a sick driver may crash
/// its caller or never answer.
VisibleGpus ask_in_child(const std::function<VisibleGpus()>& ask) {
  auto [reading, writing] = make_socket_pair();
  const pid_t child = ::fork();
  if (child < 0) throw_errno("cannot start a process to count the GPUs");
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      ::_exit(send_all(writing.get(), wire::frame(wire::encode(ask()))) ? EXIT_SUCCESS
                                                                        : EXIT_FAILURE);
    } catch (...) {
      ::_exit(EXIT_FAILURE);
    }
  }
  writing.reset();
  limit_waits(reading.get(), std::chrono::seconds(kDriverPatienceSeconds));
  Inbox inbox;
  const auto answer = inbox.await_frame(reading.get());
  if (!answer && inbox.read_from(reading.get(), /*waits=*/false) != Inbox::Read::kClosed) {
    ::kill(child, SIGKILL);  // it may be stuck in the kernel, so it is not waited for
    return {.problem = strf("NVIDIA's driver gave no answer within {} s", kDriverPatienceSeconds)};
  }
  ::waitpid(child, nullptr, 0);
  if (!answer) return {.problem = "NVIDIA's driver crashed when it was asked"};
  return wire::decode<VisibleGpus>(answer->bytes);
}

/// As ROCm finds them: the nodes of the kernel's topology that compute, and that we may open.
std::vector<Device> list_amd_gpus() {
  std::vector<Device> gpus;
  for (int node = 0;; ++node) {
    const fs::path folder = strf("/sys/class/kfd/kfd/topology/nodes/{}", node);
    if (::access(folder.c_str(), F_OK) != 0) return gpus;
    const std::string properties = try_read_file(folder / "properties").value_or("");
    const auto property = [&](const char* name) {
      const std::string label = strf("\n{} ", name);
      const std::size_t at = properties.find(label);
      return at == std::string::npos ? 0
                                     : std::strtoull(&properties[at + label.size()], nullptr, 10);
    };
    const std::string file = strf("/dev/dri/renderD{}", property("drm_render_minor"));
    if (property("simd_count") == 0 || !UniqueFd(::open(file.c_str(), O_RDWR | O_CLOEXEC)))
      continue;
    const auto place = property("location_id");
    // Some models have no unique id, so the number of the node keeps them apart.
    gpus.push_back(
        {{strf("GPU-{:016x}", property("unique_id")), std::to_string(node)},
         strf("{:04x}:{:02x}:{:02x}.0", property("domain"), place >> 8, (place >> 3) & 31)});
  }
}

VisibleGpus find_amd_gpus(const Environment& environment) {
  const std::vector<Device> all = list_amd_gpus();
  const std::vector<Device> in_rocm = apply_list(environment, kRocmDevices, all, all);
  const char* const variable =
      environment.contains("HIP_VISIBLE_DEVICES") ? "HIP_VISIBLE_DEVICES" : kCudaDevices;
  return addresses_of(apply_list(environment, variable, in_rocm, in_rocm));
}

bool hides_nvidia_gpus(const Environment& environment) {
  const auto list = environment.find(kCudaDevices);
  return list != environment.end() && (list->second.empty() || list->second.starts_with('-'));
}

}  // namespace

VisibleGpus find_gpus(const Environment& environment, DeviceList list) {
  VisibleGpus nvidia;
  if (!hides_nvidia_gpus(environment))
    nvidia = ask_in_child([&] { return find_nvidia_gpus(environment, list); });
  if (nvidia.count() > 0) return nvidia;
  VisibleGpus amd = find_amd_gpus(environment);
  return amd.count() > 0 ? amd : nvidia;
}

bool may_have_gpus(const Environment& environment) {
  const bool has_driver = ::access("/dev/nvidiactl", F_OK) == 0 || ::access("/dev/dxg", F_OK) == 0;
  return (has_driver && !hides_nvidia_gpus(environment)) || find_amd_gpus(environment).count() > 0;
}

}  // namespace dtrain::launch
