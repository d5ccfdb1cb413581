#pragma once

#include <vector>

#include "dtrain/config/launch_options.h"

namespace dtrain::launch {

struct Topology {
  /// A CPU that we may use, and the parts of the machine that it belongs to.
  struct Cpu {
    int id = 0;
    int node = 0;
    int socket = 0;
    int core = 0;   ///< The same for hardware threads of one core.
    int cache = 0;  ///< The same for those that share a last-level cache.
  };

  std::vector<Cpu> cpus;
  std::vector<int> gpu_nodes;  ///< The NUMA node of each visible GPU.
};

/// The CPUs of each local rank. A rank belongs to the NUMA node of its GPU; without one, the ranks
/// are spread evenly over the nodes. Throws InputError if `exclusive` has too few cores.
std::vector<std::vector<int>> plan_cpus(const Topology& topology, NumaBinding binding, int ranks);

/// An equal number of whole cores for each rank, in the order of the NUMA nodes. Empty if there
/// are fewer CPUs than ranks.
std::vector<std::vector<int>> share_cpus(const Topology& topology, int ranks);

}  // namespace dtrain::launch
