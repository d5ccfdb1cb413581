#include "launcher/plan/topology.h"

#include <unistd.h>

#include <algorithm>

#include "dtrain/cpus.h"
#include "dtrain/text.h"
#include "launcher/plan/machine.h"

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

Topology topology_of(const std::vector<int>& cpus) {
  Topology topology;
  std::ranges::transform(cpus, std::back_inserter(topology.cpus), read_cpu);
  return topology;
}

/// The CPUs of mpirun, or of its daemon on this node. That is the nearest ancestor which is not
/// itself part of the rank, as a wrapper script is. Empty if mpirun did not start us.
std::vector<int> cpus_of_mpirun(const Environment& environment) {
  const char* const mark =
      environment.contains("MPI_LOCALNRANKS") ? "MPI_LOCALNRANKS" : "OMPI_COMM_WORLD_RANK";
  if (!environment.contains(mark)) return {};
  const auto file_of = [](pid_t pid, const char* name) {
    return try_read_file(strf("/proc/{}/{}", pid, name)).value_or("");
  };
  pid_t ancestor = ::getppid();
  while (contains(file_of(ancestor, "environ"), strf("{}=", mark)))
    ancestor = static_cast<pid_t>(number_after(file_of(ancestor, "status"), "PPid:"));
  return ancestor == 0 ? std::vector<int>() : allowed_cpus(ancestor);
}

/// Open MPI 4 passes each option about binding on as a variable. Later ones do not say.
bool is_bound_by_default(const Environment& environment) {
  const auto is_a_choice = [](const auto& variable) {
    const auto& [name, value] = variable;
    return name.starts_with("OMPI_MCA_hwloc_base_") ||
           (name.starts_with("OMPI_MCA_") &&
            (contains(name, "rankfile") || contains(name, "rank_file") ||
             contains(name, "cpus_per") || contains(to_lower(value), ":pe=")));
  };
  return environment.contains("OMPI_MCA_orte_bound_at_launch") &&
         std::ranges::none_of(environment, is_a_choice);
}

}  // namespace

Topology read_topology(const VisibleGpus& gpus) {
  Topology topology = topology_of(allowed_cpus());
  for (const std::string& address : gpus.pci_addresses)
    topology.gpu_nodes.push_back(
        leading_number(strf("/sys/bus/pci/devices/{}/numa_node", address), -1));
  return topology;
}

std::optional<std::string> undo_default_mpi_binding(const Environment& environment) {
  if (!is_bound_by_default(environment)) return std::nullopt;
  const auto launchers =
      to_integer(value_of(environment, "OMPI_COMM_WORLD_LOCAL_SIZE")).value_or(0);
  const auto place = to_integer(value_of(environment, "OMPI_COMM_WORLD_LOCAL_RANK")).value_or(-1);
  const std::vector<int> all = cpus_of_mpirun(environment);
  if (place < 0 || place >= launchers || launchers > std::ssize(all)) return std::nullopt;
  const std::vector<int> share =
      share_cpus(topology_of(all), static_cast<int>(launchers))[static_cast<std::size_t>(place)];
  const auto bound = std::ssize(allowed_cpus());
  if (std::ssize(share) <= bound) return std::nullopt;
  bind_to_cpus(share);
  return strf(
      "mpirun bound this launcher to {}, so it takes {} for its ranks; to choose for "
      "yourself, give mpirun --bind-to none or another binding",
      count_of(bound, "CPU"), share.size());
}

std::optional<std::string> check_mpi_binding(const Environment& environment, int ranks) {
  const auto all = std::ssize(cpus_of_mpirun(environment));
  if (all == 0) return std::nullopt;
  const std::vector<Topology::Cpu> cpus = read_topology().cpus;
  const auto bound = std::ssize(cpus);
  const bool is_one_core = std::ranges::count(cpus, cpus[0].core, &Topology::Cpu::core) == bound;
  if (bound >= all || (bound >= ranks && !is_one_core)) return std::nullopt;
  return strf(
      "warning: mpirun bound this launcher, and so its {}, to {} of {}; give mpirun "
      "--bind-to none",
      count_of(ranks, "rank"), bound, count_of(all, "CPU"));
}

}  // namespace dtrain::launch
