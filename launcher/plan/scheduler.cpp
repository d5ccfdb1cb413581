#include "launcher/plan/scheduler.h"

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/plan/hostlist.h"

namespace dtrain::launch {
namespace {

using Names = std::initializer_list<const char*>;

std::string first_set(const Environment& environment, Names names) {
  for (const char* name : names) {
    if (std::string value = value_of(environment, name); !value.empty()) return value;
  }
  return "";
}

/// From the first pair of which both are set.
std::optional<SchedulerPlace> read_place(
    const Environment& environment, const char* name,
    std::initializer_list<std::pair<const char*, const char*>> pairs) {
  for (const auto& [count_variable, rank_variable] : pairs) {
    const std::string count_text = value_of(environment, count_variable);
    const std::string rank_text = value_of(environment, rank_variable);
    if (count_text.empty() || rank_text.empty()) continue;
    const std::int64_t count = to_integer(count_text).value_or(0);
    const std::int64_t rank = to_integer(rank_text).value_or(-1);
    if (rank < 0 || rank >= count || count > std::int64_t{kMaxHosts}) {
      throw InputError(strf("{} is {} and {} is {}, which cannot be; --standalone ignores them",
                            rank_variable, in_quotes(rank_text), count_variable,
                            in_quotes(count_text)));
    }
    return SchedulerPlace{name, static_cast<int>(count), static_cast<int>(rank)};
  }
  return std::nullopt;
}

std::string first_slurm_host(const Environment& environment) {
  const auto entries = split_host_list(
      first_set(environment, {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"}));
  return entries.empty() ? "" : expand_hosts(entries[0])[0];
}

// MPI names no host for rank 0. Usually that is the first of the allocation, or where mpirun runs.
std::string first_mpi_host(const Environment& environment, int count) {
  if (to_integer(first_set(environment, {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"})) ==
      count)
    return "127.0.0.1";
  if (std::string host = first_slurm_host(environment); !host.empty()) return host;
  constexpr std::string_view kScheme = "tcp://";
  const std::string uri = value_of(environment, "OMPI_MCA_orte_hnp_uri");
  if (!contains(uri, kScheme)) return "";
  const std::string addresses = uri.substr(uri.find(kScheme) + kScheme.size());
  return addresses.substr(0, addresses.find_first_of(",:"));
}

}  // namespace

std::optional<SchedulerPlace> read_scheduler(const Environment& environment) {
  // mpirun comes first: inside an allocation it starts its own daemons with srun.
  auto place =
      read_place(environment, "mpirun", {{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"}});
  const bool is_srun =
      !first_set(environment, {"SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NODELIST",
                               "SLURM_STEP_NUM_NODES", "SLURM_STEP_NUM_TASKS"})
           .empty();
  const bool is_hydra = environment.contains("MPI_LOCALNRANKS");  // srun may set PMI_RANK too
  if (!place && (!is_srun || is_hydra))
    place = read_place(environment, "mpirun", {{"PMI_SIZE", "PMI_RANK"}});
  if (place) {
    place->first_host = first_mpi_host(environment, place->count);
    place->job_id = first_set(environment, {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
    return place;
  }
  if (!is_srun) return std::nullopt;
  place = read_place(environment, "srun",
                     {{"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"},
                      {"SLURM_STEP_NUM_NODES", "SLURM_NODEID"},
                      {"SLURM_NTASKS", "SLURM_PROCID"},
                      {"SLURM_JOB_NUM_NODES", "SLURM_NODEID"},
                      {"SLURM_NNODES", "SLURM_NODEID"}});
  if (!place) return std::nullopt;
  place->first_host = first_slurm_host(environment);
  place->job_id = strf("{}.{}", first_set(environment, {"SLURM_JOB_ID", "SLURM_JOBID"}),
                       first_set(environment, {"SLURM_STEP_ID", "SLURM_STEPID"}));
  return place;
}

}  // namespace dtrain::launch
