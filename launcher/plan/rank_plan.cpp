#include "launcher/plan/rank_plan.h"

#include <algorithm>
#include <array>

#include "dtrain/config/launch_syntax.h"
#include "dtrain/text.h"
#include "launcher/plan/frameworks.h"
#include "launcher/plan/tracking.h"
#include "runtime/rank/error_file.h"
#include "runtime/rank/progress.h"
#include "runtime/session/claim.h"

namespace dtrain::launch {
namespace {

std::vector<std::string> plan_arguments(const Job& job, int local_rank) {
  if (!job.request.worker_arguments.empty()) return job.request.worker_arguments;
  if (job.kind == Job::Kind::kWorker && job.options().resume) return {"--resume", job.paths.config};
  if (job.kind == Job::Kind::kWorker) return {job.paths.config};
  std::vector<std::string> arguments;
  if (job.options().local_rank && !job.options().use_env)
    arguments.push_back(strf("--local-rank={}", local_rank));
  for (auto word = job.request.target.begin() + 1; word != job.request.target.end(); ++word) {
    arguments.push_back(replace_all(*word, "${local_rank}", std::to_string(local_rank)));
  }
  return arguments;
}

std::vector<std::string> plan_command(const Job& job, const std::vector<std::string>& arguments) {
  std::vector<std::string> command;
  if (job.kind != Job::Kind::kProgram) command.push_back(job.runner);
  if (job.kind == Job::Kind::kPython) command.emplace_back("-u");
  if (job.options().module) command.emplace_back("-m");
  if (job.kind != Job::Kind::kWorker) command.push_back(job.request.target[0]);
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

/// Variables that apply only where the user has not set them.
Environment plan_defaults(const Job& job, const StoreRoute& store) {
  Environment defaults{{"TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"}};
  if (job.options().tune) {
    // Or glibc hands each step's tensors back to the kernel, and faults them in again.
    defaults["MALLOC_MMAP_THRESHOLD_"] = std::to_string(32 << 20);
    defaults["MALLOC_TRIM_THRESHOLD_"] = std::to_string(1 << 30);
  }
  if (job.is_tuned()) {
    // The same on every rank: all wait for the slowest, so spare cores would buy nothing.
    defaults["OMP_NUM_THREADS"] = std::to_string(std::max(job.machine.cores / job.ranks, 1));
  } else if (job.ranks > 1) {
    defaults["OMP_NUM_THREADS"] = "1";
  }
  // A Python that the probe does not reach should give a stack too, when it crashes.
  if (job.runs_python ? !job.has_probe() : job.kind == Job::Kind::kProgram)
    defaults["PYTHONFAULTHANDLER"] = "1";
  if (!store.interface.empty()) defaults["GLOO_SOCKET_IFNAME"] = store.interface;
  // Left alone, NCCL reads nccl.conf and prefers InfiniBand. Without the "=" a name is a prefix.
  if (!store.interface.empty() && !job.options().local_addr.empty())
    defaults["NCCL_SOCKET_IFNAME"] = "=" + store.interface;
  defaults.merge(tracking_defaults(job));
  return job.unless_set(defaults);
}

/// Inserting keeps what is there: the contract beats --env, which beats the defaults.
void add_job_variables(Environment& variables, const Job& job, const StoreRoute& store) {
  const LaunchOptions& options = job.options();
  variables.insert({{"ROLE_NAME", options.role},
                    {"TORCHELASTIC_MAX_RESTARTS", std::to_string(options.max_restarts)},
                    {"TORCHELASTIC_RUN_ID", job.run_id},
                    {"TORCHELASTIC_SIGNALS_TO_HANDLE", join(options.signals_to_handle, ",")}});
  if (job.paths.is_run) variables[kRunDirVariable] = job.paths.run_dir;
  if (job.paths.is_run && job.request.is_run_unnamed) variables[runtime::kUnnamedRunVariable] = "1";
  if (options.checks == CheckMode::kOff) variables["DTRAIN_NO_CHECKS"] = "1";
  if (options.attach) variables["DTRAIN_ATTACH"] = options.accelerate_config;
  if (options.no_snapshots) variables[kNoSnapshotsVariable] = "1";
  if (!job.devices.empty() && !options.virtual_local_rank)
    variables["CUDA_VISIBLE_DEVICES"] = join(job.devices, ",");
  variables.insert(options.env.begin(), options.env.end());
  variables.merge(plan_defaults(job, store));
}

/// SLURM's tasks are the launchers or a shell, but Lightning, ignite and others take them to be the
/// ranks as soon as they see these variables, however the launcher was started.
void add_slurm_variables(Environment& variables, const Job& job) {
  const auto is_set = [&](const char* name) { return job.machine.environment.contains(name); };
  if (std::ranges::none_of(
          std::array{"SLURM_JOB_ID", "SLURM_JOBID", "SLURM_PROCID", "SLURM_NTASKS"}, is_set))
    return;
  for (const auto& [slurms, ours] : {std::pair{"SLURM_PROCID", "RANK"},
                                     {"SLURM_LOCALID", "LOCAL_RANK"},
                                     {"SLURM_NODEID", "GROUP_RANK"},
                                     {"SLURM_NTASKS", "WORLD_SIZE"},
                                     {"SLURM_NPROCS", "WORLD_SIZE"},
                                     {"SLURM_NTASKS_PER_NODE", "LOCAL_WORLD_SIZE"},
                                     {"SLURM_NNODES", "GROUP_WORLD_SIZE"}})
    variables[slurms] = variables.at(ours);
}

std::string plan_label(const Job& job, const RankEnvironment& place) {
  const LaunchOptions& options = job.options();
  std::string label = options.log_line_prefix_template.empty() ? "[${role_name}${local_rank}]:"
                                                               : options.log_line_prefix_template;
  // One console for several hosts would show each local rank many times over.
  if (options.log_line_prefix_template.empty() && !job.request.host_name.empty())
    label = "[${role_name}${rank}]:";
  const Environment values{{"role_name", options.role},
                           {"local_rank", std::to_string(place.local_rank)},
                           {"rank", std::to_string(place.rank)},
                           {"hostname", job.machine.host}};
  for (const auto& [name, value] : values) {
    label = replace_all(replace_all(label, "${" + name + "}", value), "$" + name, value);
  }
  return label;
}

StreamPlan plan_stream(const LaunchOptions& options, int local_rank, Stream stream) {
  const int bit =
      stream == Stream::kOut ? config::StreamChoice::kStdout : config::StreamChoice::kStderr;
  const bool teed = (config::parse_stream_choice(options.tee).of(local_rank) & bit) != 0;
  const bool redirected =
      (config::parse_stream_choice(options.redirects).of(local_rank) & bit) != 0;
  const auto& filter = options.local_ranks_filter;
  const bool shown = filter.empty() || std::ranges::any_of(filter, [&](const std::string& entry) {
                       return to_integer(trim(entry)) == local_rank;
                     });
  // As in torchrun, a log folder of /dev/null also undoes redirection, which would lose the output.
  const bool has_logs = options.log_dir != "/dev/null";
  return {.to_console = shown && (teed || !redirected || !has_logs),
          .to_log = has_logs,
          .labelled = teed,
          .log_is_due = teed || redirected};
}

}  // namespace

RankPlan plan_rank(const Job& job, const Placement& placement, const StoreRoute& store,
                   int local_rank) {
  const LaunchOptions& options = job.options();
  const auto slot = static_cast<std::size_t>(local_rank);
  const RankZero& zero = store.rank_zero;
  const bool is_in_launcher = zero.store_port == 0;
  const RankEnvironment place{.rank = placement.first_rank + local_rank,
                              .world_size = placement.world_size,
                              .local_rank = local_rank,
                              .local_world_size = job.ranks,
                              .node_rank = placement.node_rank,
                              .node_count = placement.node_count,
                              .attempt = placement.attempt,
                              .master_addr = is_in_launcher ? store.address : zero.address,
                              .master_port = is_in_launcher ? store.port : zero.store_port,
                              .launcher_hosts_store = is_in_launcher};
  RankPlan plan{.rank = place.rank,
                .arguments = plan_arguments(job, local_rank),
                .variables = place.to_variables(),
                .cpus = job.cpus.empty() ? std::vector<int>{} : job.cpus.at(slot),
                .reads_stdin = options.stdin_rank == place.rank,
                .is_alone = place.world_size == 1,
                .log_dir = job.paths.attempt_logs(placement.attempt) /
                           std::to_string(job.paths.logs_by_local_rank ? local_rank : place.rank),
                .label = plan_label(job, place),
                // Our worker's rank 0 speaks for the whole job.
                .labelled_on_terminal =
                    place.world_size > 1 && (job.kind != Job::Kind::kWorker || place.rank > 0)};
  plan.command = plan_command(job, plan.arguments);
  for (const Stream stream : kStreams)
    plan.streams[stream] = plan_stream(options, local_rank, stream);

  plan.variables[kErrorFileVariable] = plan.error_file();
  if (options.hang_timeout || options.learns_hang_timeout ||
      options.progress_from == ProgressSource::kHeartbeat)
    plan.variables[kHeartbeatFileVariable] = plan.heartbeat_file();
  if (options.virtual_local_rank) {
    plan.variables["LOCAL_RANK"] = "0";
    plan.variables["CUDA_VISIBLE_DEVICES"] = job.devices.at(slot);
  }
  add_slurm_variables(plan.variables, job);
  if (starts_with_place(job))
    plan.variables.merge(place_variables(job.framework, job, placement, store, local_rank));
  add_job_variables(plan.variables, job, store);
  plan.variables.merge(framework_defaults(job, store));
  return plan;
}

bool wants_store_in_rank_zero(const Job& job) {
  return !job.request.target.empty() &&
         value_of(job.users_environment(), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1";
}

RankPlan plan_template(const Job& job, const StoreRoute& store) {
  RankPlan plan{.command = plan_command(job, plan_arguments(job, 0)),
                .log_dir = job.paths.logs / "template" / job.machine.host};
  for (const Stream stream : kStreams) plan.streams[stream] = plan_stream(job.options(), 0, stream);
  for (const Stream stream : kStreams) plan.streams[stream].log_is_due = false;
  add_job_variables(plan.variables, job, store);
  return plan;
}

std::string describe(const RankPlan& plan) {
  std::string text = strf("# rank {}\n", plan.rank);
  for (const auto& [name, value] : plan.variables)
    text += strf("{}={} \\\n", shell_quote(name), shell_quote(value));
  std::vector<std::string> cpus;
  std::ranges::transform(plan.cpus, std::back_inserter(cpus),
                         [](int cpu) { return std::to_string(cpu); });
  if (!cpus.empty()) text += strf("taskset --cpu-list {} ", join(cpus, ","));
  std::vector<std::string> words;
  std::ranges::transform(plan.command, std::back_inserter(words), shell_quote);
  return text + join(words, " ") + '\n';
}

}  // namespace dtrain::launch
