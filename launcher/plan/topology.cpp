#include "launcher/plan/topology.h"

#include <algorithm>

#include "dtrain/cpus.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

/// The number that a file starts with; of a list of CPUs, that is a name for the whole list.
int leading_number(const fs::path& file, int fallback) {
  const std::string text = try_read_file(file, 32).value_or("");
  return static_cast<int>(
      to_integer(text.substr(0, text.find_first_of("-,\n", 1))).value_or(fallback));
}

Topology::Cpu read_cpu(int id) {
  const fs::path folder = strf("/sys/devices/system/cpu/cpu{}", id);
  Topology::Cpu cpu{.id = id,
                    .socket = leading_number(folder / "topology/physical_package_id", 0),
                    .core = leading_number(folder / "topology/thread_siblings_list", id),
                    .cache = leading_number(folder / "cache/index3/shared_cpu_list", 0)};
  for (const fs::path& entry : list_directory(folder)) {
    const std::string name = entry.filename();
    if (name.starts_with("node"))
      cpu.node = static_cast<int>(to_integer(name.substr(4)).value_or(0));
  }
  return cpu;
}

std::vector<int> read_gpu_nodes(const Environment& environment) {
  std::vector<fs::path> gpus = list_directory("/proc/driver/nvidia/gpus");
  std::ranges::sort(gpus);
  const auto node_of = [](const fs::path& gpu) {
    return leading_number("/sys/bus/pci/devices" / gpu.filename() / "numa_node", -1);
  };
  std::vector<int> nodes;
  if (!environment.contains("CUDA_VISIBLE_DEVICES"))
    std::ranges::transform(gpus, std::back_inserter(nodes), node_of);
  for (const std::string& entry : split(value_of(environment, "CUDA_VISIBLE_DEVICES"), ',')) {
    const auto index = to_integer(trim(entry));
    const auto gpu = std::ranges::find_if(gpus, [&](const fs::path& candidate) {
      if (index) return &candidate - gpus.data() == *index;
      return contains(try_read_file(candidate / "information").value_or(""),
                      trim(entry));  // a UUID
    });
    nodes.push_back(gpu == gpus.end() ? -1 : node_of(*gpu));
  }
  return nodes;
}

}  // namespace

Topology read_topology(const Environment& environment) {
  Topology topology{.gpu_nodes = read_gpu_nodes(environment)};
  std::ranges::transform(allowed_cpus(), std::back_inserter(topology.cpus), read_cpu);
  return topology;
}

}  // namespace dtrain::launch
