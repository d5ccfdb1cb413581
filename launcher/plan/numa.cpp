#include "launcher/plan/numa.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

using Cpu = Topology::Cpu;
using Part = int Cpu::*;

/// The distinct values of `part` among `cpus`, in order.
std::vector<int> parts_of(const std::vector<Cpu>& cpus, Part part) {
  std::set<int> values;
  for (const Cpu& cpu : cpus) values.insert(cpu.*part);
  return {values.begin(), values.end()};
}

std::vector<Cpu> within(std::vector<Cpu> cpus, Part part, const std::vector<int>& values) {
  std::erase_if(cpus, [&](const Cpu& cpu) { return std::ranges::count(values, cpu.*part) == 0; });
  return cpus;
}

std::vector<int> home_nodes(const Topology& topology, std::size_t ranks) {
  const std::vector<int> nodes = parts_of(topology.cpus, &Cpu::node);
  std::vector<int> homes;
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    const bool is_near_gpu =
        rank < topology.gpu_nodes.size() && std::ranges::count(nodes, topology.gpu_nodes[rank]) > 0;
    homes.push_back(is_near_gpu ? topology.gpu_nodes[rank] : nodes.at(rank * nodes.size() / ranks));
  }
  return homes;
}

}  // namespace

std::vector<std::vector<int>> plan_cpus(const Topology& topology, NumaBinding binding, int ranks) {
  const std::vector<int> homes = home_nodes(topology, static_cast<std::size_t>(ranks));
  std::vector<std::vector<int>> plan;
  for (auto home = homes.begin(); home != homes.end(); ++home) {
    std::vector<Cpu> cpus = within(topology.cpus, &Cpu::node, {*home});
    const auto place = std::count(homes.begin(), home, *home);
    const auto neighbours = std::ranges::count(homes, *home);
    if (binding == NumaBinding::kSocket) {
      cpus = within(topology.cpus, &Cpu::socket, {cpus.front().socket});
    } else if (binding == NumaBinding::kCoreComplex) {
      const std::vector<int> caches = parts_of(cpus, &Cpu::cache);
      cpus = within(cpus, &Cpu::cache, {caches[static_cast<std::size_t>(place) % caches.size()]});
    } else if (binding == NumaBinding::kExclusive) {
      const std::vector<int> cores = parts_of(cpus, &Cpu::core);
      const auto count = std::ssize(cores);
      if (count < neighbours) {
        throw InputError(strf(
            "--numa-binding exclusive needs a core for each rank, but NUMA node {} has {} for {}; "
            "use fewer ranks, or --numa-binding node",
            *home, count_of(count, "core"), count_of(neighbours, "rank")));
      }
      cpus = within(cpus, &Cpu::core,
                    {cores.begin() + (place * count / neighbours),
                     cores.begin() + ((place + 1) * count / neighbours)});
    }
    plan.push_back(parts_of(cpus, &Cpu::id));
  }
  return plan;
}

std::vector<std::vector<int>> share_cpus(const Topology& topology, int ranks) {
  std::vector<Cpu> cpus = topology.cpus;
  std::ranges::sort(cpus, {}, [](const Cpu& cpu) { return std::tie(cpu.node, cpu.core, cpu.id); });
  const auto share = std::ssize(cpus) / ranks;
  std::vector<std::vector<int>> plan;
  for (auto first = cpus.begin(); share > 0 && std::ssize(plan) < ranks; first += share)
    plan.push_back(parts_of({first, first + share}, &Cpu::id));
  return plan;
}

}  // namespace dtrain::launch
