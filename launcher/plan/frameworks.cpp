#include "launcher/plan/frameworks.h"

#include <algorithm>
#include <array>

#include "dtrain/text.h"
#include "runtime/ipc/addresses.h"

namespace dtrain::launch {
namespace {

bool drives_xla(const PythonSource& code) {
  return code.has_import("torch_xla.distributed") || code.uses_spmd || code.names_launch;
}

/// Those that MPICH's own launcher sets.
Environment mpi_variables(const Job& job, const Placement& placement, const StoreRoute& store,
                          int local_rank) {
  const std::string rank = std::to_string(placement.first_rank + local_rank);
  return {{"PMI_PORT", strf("{}:{}", store.address, store.port)},
          {"PMI_ID", rank},
          {"PMI_RANK", rank},
          {"PMI_SIZE", std::to_string(placement.world_size)},
          {"MPI_LOCALRANKID", std::to_string(local_rank)},
          {"MPI_LOCALNRANKS", std::to_string(job.ranks)}};
}

/// No controller is named. Each build has a default that it can run, and crashes on one that it
/// lacks.
Environment horovod_variables(const Job& job, const Placement& placement, const StoreRoute& store,
                              int local_rank) {
  // The cross rank counts only the nodes that have this local rank.
  int cross_rank = placement.node_rank;
  int cross_size = placement.node_count;
  for (int node = 0; const int ranks : placement.uneven_ranks) {
    if (ranks <= local_rank) --cross_size;
    if (ranks <= local_rank && node < placement.node_rank) --cross_rank;
    ++node;
  }
  Environment variables{{"HOROVOD_RANK", std::to_string(placement.first_rank + local_rank)},
                        {"HOROVOD_SIZE", std::to_string(placement.world_size)},
                        {"HOROVOD_LOCAL_RANK", std::to_string(local_rank)},
                        {"HOROVOD_LOCAL_SIZE", std::to_string(job.ranks)},
                        {"HOROVOD_CROSS_RANK", std::to_string(cross_rank)},
                        {"HOROVOD_CROSS_SIZE", std::to_string(cross_size)},
                        // This is only a label, and two nodes may have one host name.
                        {"HOROVOD_HOSTNAME", strf("node{}", placement.node_rank)},
                        {"HOROVOD_GLOO_RENDEZVOUS_ADDR", store.address},
                        {"HOROVOD_GLOO_RENDEZVOUS_PORT", std::to_string(store.port)}};
  variables.merge(mpi_variables(job, placement, store, local_rank));
  return variables;
}

/// JAX has no variables of its own for these. It takes any URI as a sign of Open MPI.
Environment jax_variables(const Job& job, const Placement& placement, int local_rank) {
  return {{"OMPI_MCA_orte_hnp_uri", "dtrain"},
          {"OMPI_COMM_WORLD_SIZE", std::to_string(placement.world_size)},
          {"OMPI_COMM_WORLD_RANK", std::to_string(placement.first_rank + local_rank)},
          {"OMPI_COMM_WORLD_LOCAL_RANK",
           std::to_string(job.options().virtual_local_rank ? 0 : local_rank)}};
}

Environment defaults_of(Framework framework, const Job& job, const StoreRoute& store) {
  Environment defaults;
  if (framework == Framework::kHorovod && !store.interface.empty())
    defaults["HOROVOD_GLOO_IFACE"] = store.interface;
  if (framework == Framework::kJax) {
    defaults["JAX_COORDINATOR_ADDRESS"] =
        with_port(store.rank_zero.address, store.rank_zero.free_port);
    // That service takes SIGTERM as mere news. The probe starts it for a program that asks for the
    // news.
    defaults["JAX_ENABLE_PREEMPTION_SERVICE"] = "false";
  }
  return job.unless_set(defaults);
}

}  // namespace

bool may_use_torch_distributed(const PythonSource& code) {
  constexpr std::array kModules{"torch.distributed", "accelerate",   "deepspeed",        "ignite",
                                "lightning",         "transformers", "pytorch_lightning"};
  return code.makes_torch_group ||
         std::ranges::any_of(kModules, [&](const char* name) { return code.has_import(name); });
}

Framework imported_framework(const PythonSource& code) {
  if (code.has_import("horovod")) return Framework::kHorovod;
  if (code.has_import("torch_xla")) return Framework::kXla;
  // With both, JAX takes its place from MPI or from the probe, while MPI needs it before its
  // import.
  if (code.has_import("mpi4py.MPI")) return Framework::kMpi;
  return code.has_import("jax") ? Framework::kJax : Framework::kAuto;
}

Framework recognise_framework(const PythonSource& code) {
  const Framework imported = imported_framework(code);
  // torch_xla's own programs use torch.distributed too.
  if (imported == Framework::kXla && drives_xla(code)) return imported;
  return may_use_torch_distributed(code) ? Framework::kAuto : imported;
}

Environment framework_defaults(const Job& job, const StoreRoute& store) {
  Environment defaults = defaults_of(job.framework, job, store);
  if (job.framework != Framework::kAuto) defaults[kFrameworkVariable] = name_of(job.framework);
  return defaults;
}

Environment place_variables(Framework framework, const Job& job, const Placement& placement,
                            const StoreRoute& store, int local_rank) {
  if (framework == Framework::kHorovod) return horovod_variables(job, placement, store, local_rank);
  if (framework == Framework::kMpi) return mpi_variables(job, placement, store, local_rank);
  return framework == Framework::kJax ? jax_variables(job, placement, local_rank) : Environment{};
}

bool starts_with_place(const Job& job) {
  return job.framework != Framework::kJax || job.options().framework == Framework::kJax ||
         !job.has_probe();
}

Environment late_variables(Framework framework, const Job& job, const Placement& placement,
                           const StoreRoute& store, int local_rank) {
  if (job.framework == Framework::kTorch) return {};
  Environment variables = place_variables(framework, job, placement, store, local_rank);
  variables.merge(defaults_of(framework, job, store));
  return variables;
}

}  // namespace dtrain::launch
