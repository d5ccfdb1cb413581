#include "launcher/plan/scheduler.h"

#include <fcntl.h>
#include <unistd.h>

#include <limits>

#include "dtrain/error.h"
#include "dtrain/files.h"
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

std::string first_host_in(const Environment& environment, Names lists) {
  const auto entries = split_host_list(first_set(environment, lists));
  return entries.empty() ? "" : expand_hosts(entries[0])[0];
}

// MPI names no host for rank 0. Usually that is the first of the allocation, or where mpirun runs.
std::string first_mpi_host(const Environment& environment, int count) {
  if (to_integer(first_set(environment, {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"})) ==
      count)
    return "127.0.0.1";
  // The step is that of mpirun's daemons, and leaves out the node where mpirun itself runs.
  if (std::string host = first_host_in(environment, {"SLURM_JOB_NODELIST", "SLURM_NODELIST"});
      !host.empty())
    return host;
  constexpr std::string_view kScheme = "tcp://";
  const std::string uri = value_of(environment, "OMPI_MCA_orte_hnp_uri");
  if (!contains(uri, kScheme)) return "";
  const std::string addresses = uri.substr(uri.find(kScheme) + kScheme.size());
  return addresses.substr(0, addresses.find_first_of(",:"));
}

bool is_in_slurm_step(const Environment& environment) {
  return !first_set(environment, {"SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NODELIST",
                                  "SLURM_STEP_NUM_NODES", "SLURM_STEP_NUM_TASKS"})
              .empty();
}

// `srun --pty bash` gives its terminal to task 0, and the other tasks' shells end at once.
bool is_typed_in_slurm_shell(const Environment& environment) {
  if (!environment.contains("SLURM_PTY_PORT") ||
      to_integer(value_of(environment, "SLURM_PROCID")).value_or(0) != 0)
    return false;
  const auto task = to_integer(value_of(environment, "SLURM_TASK_PID"));
  if (!task) return true;
  // The variable is also there when srun --pty runs a launcher or a script on every task, and in
  // the steps that such a shell starts. But those steps have no terminal, and only an interactive
  // shell gives each command a process group of its own.
  const UniqueFd terminal(::open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  return terminal && ::getpgid(static_cast<pid_t>(*task)) != ::getpgrp();
}

std::optional<SchedulerPlace> read_mpirun(const Environment& environment) {
  auto place =
      read_place(environment, "mpirun", {{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"}});
  const bool is_hydra = environment.contains("MPI_LOCALNRANKS");  // srun may set PMI_RANK too
  if (!place && (!is_in_slurm_step(environment) || is_hydra))
    place = read_place(environment, "mpirun", {{"PMI_SIZE", "PMI_RANK"}});
  if (!place) return std::nullopt;
  place->first_host = first_mpi_host(environment, place->count);
  place->job_id = first_set(environment, {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
  return place;
}

std::optional<SchedulerPlace> read_srun(const Environment& environment) {
  if (!is_in_slurm_step(environment) || is_typed_in_slurm_shell(environment)) return std::nullopt;
  auto place = read_place(environment, "srun",
                          {{"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"},
                           {"SLURM_STEP_NUM_NODES", "SLURM_NODEID"},
                           {"SLURM_NTASKS", "SLURM_PROCID"},
                           {"SLURM_JOB_NUM_NODES", "SLURM_NODEID"},
                           {"SLURM_NNODES", "SLURM_NODEID"}});
  if (!place) return std::nullopt;
  place->first_host =
      first_host_in(environment, {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"});
  place->job_id = strf("{}.{}", first_set(environment, {"SLURM_JOB_ID", "SLURM_JOBID"}),
                       first_set(environment, {"SLURM_STEP_ID", "SLURM_STEPID"}));
  return place;
}

// A pod of an Indexed Job is told its index, but neither the number of pods nor their names.
std::optional<SchedulerPlace> read_kubernetes(const Environment& environment) {
  const std::string text = value_of(environment, "JOB_COMPLETION_INDEX");
  if (text.empty()) return std::nullopt;
  const std::int64_t index = to_integer(text).value_or(-1);
  if (index < 0 || index > std::numeric_limits<int>::max()) {
    throw InputError(
        strf("JOB_COMPLETION_INDEX is {}, which is no pod's index; unset it, or give --standalone",
             in_quotes(text)));
  }
  return SchedulerPlace{.name = "Kubernetes", .count = 0, .rank = static_cast<int>(index)};
}

}  // namespace

std::optional<SchedulerPlace> read_scheduler(const Environment& environment) {
  // The innermost comes first: mpirun starts its daemons with srun, and either may run in a pod.
  if (auto place = read_mpirun(environment)) return place;
  if (auto place = read_srun(environment)) return place;
  return read_kubernetes(environment);
}

}  // namespace dtrain::launch
