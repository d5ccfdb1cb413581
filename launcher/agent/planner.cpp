#include "launcher/agent/planner.h"

#include <csignal>

#include <nlohmann/json.hpp>

#include "dtrain/text.h"
#include "launcher/plan/frameworks.h"
#include "launcher/plan/resolve.h"
#include "launcher/process/python_support.h"
#include "runtime/ipc/addresses.h"
#include "runtime/session/claim.h"

namespace dtrain::launch {
namespace {

// Nobody asked for the logs in a temporary folder, and that may be in memory.
constexpr std::uint64_t kTemporaryLogBytes = 32 << 20;

}  // namespace

Planner::Planner(const Job& job, Console& console, const ProgressBoard& progress,
                 const ChannelServer& channels)
    : job_(job),
      console_(console),
      progress_(progress),
      channels_(channels),
      has_probe_(job.has_probe() && python_archive_fits()) {
  if (job.runs_python && job.has_probe() && !has_probe_)
    console.say("the ranks run without the probe, since `ulimit -f` is too small for it");
}

// A node that shares the coordinator's machine got there over loopback, which is no use to others.
std::string Planner::own_address() const {
  const bool is_outside = is_loopback(reach_.own_address) && !reach_.outside_address.empty();
  return is_outside ? reach_.outside_address : reach_.own_address;
}

void Planner::route_to_store(const RankZero& rank_zero) {
  const std::string own = own_address();
  store_ = {own == reach_.own_address ? reach_.coordinator : own, reach_.port, interface_of(own),
            rank_zero};
  if (store_.rank_zero.address.empty()) store_.rank_zero.address = store_.address;
}

PlannedRank Planner::plan_rank(const Placement& placement, int local_rank) const {
  RankPlan plan = launch::plan_rank(job_, placement, store_, local_rank);
  plan.variables[kProgressVariable] = progress_.variable_for(local_rank);
  plan.variables[runtime::kChannelVariable] = channels_.variable_for(placement.attempt, local_rank);
  plan.variables[runtime::kLaunchVariable] =
      strf("{}:{:08x}", placement.launch, runtime::crc32_of(join(job_.request.target, "\n")));
  if (placement.replay_until > 0)
    plan.variables[kReplayVariable] = to_text({{"until", placement.replay_until}});
  if (has_probe_) plan.variables["DTRAIN_STACKS_FILE"] = plan.stacks_file();
  if (has_probe_ && job_.keeps_standby())
    plan.variables["DTRAIN_NOTES_IMPORTS"] = join(job_.options().preload, ",");
  keeper::Start start{placement.attempt,
                      local_rank,
                      {plan.arguments, plan.variables, plan.cpus},
                      plan.command,
                      whole_environment(plan.variables),
                      ignored_signals()};
  if (has_probe_) {
    std::string& path = start.environment["PYTHONPATH"];
    path = python_archive() + (path.empty() ? "" : ":") + path;
  }
  return {std::move(plan), std::move(start)};
}

std::pair<RankPlan, keeper::StartTemplate> Planner::plan_template() const {
  const RankPlan plan = launch::plan_template(job_, store_);
  std::vector<std::string> command = plan.command;
  if (job_.runs_python) {
    command = {job_.runner, "-u", python_archive(), join(job_.options().preload, ",")};
    if (job_.options().module) command.emplace_back("-m");
    command.push_back(job_.request.target.at(0));
  }
  return {plan, {command, whole_environment(plan.variables), ignored_signals()}};
}

Environment Planner::late_variables(const std::string& framework, const Placement& placement,
                                    int local_rank) const {
  const auto found = std::ranges::find(kFrameworkNames, framework) - kFrameworkNames.begin();
  return launch::late_variables(static_cast<Framework>(found), job_, placement, store_, local_rank);
}

OutputTargets Planner::output_targets(int attempt) const {
  const bool is_limited = job_.paths.is_temporary && !job_.paths.logs_by_local_rank;
  OutputTargets targets{console_, is_limited ? std::optional(kTemporaryLogBytes) : std::nullopt};
  const PerStream<std::vector<std::string>> filters{job_.options().duplicate_stdout_filters,
                                                    job_.options().duplicate_stderr_filters};
  for (const Stream stream : kStreams) {
    if (filters[stream].empty()) continue;
    LogFile file(job_.paths.attempt_logs(attempt) / strf("filtered_{}.log", name_of(stream)),
                 std::nullopt, [this](const std::string& message) { console_.say(message); });
    targets.filtered[stream] = std::make_shared<FilteredLog>(std::move(file), filters[stream]);
  }
  return targets;
}

Environment Planner::whole_environment(Environment variables) const {
  variables.insert(job_.machine.environment.begin(), job_.machine.environment.end());
  variables.erase(kSecretVariable);
  // A rank does not inherit that descriptor of mpiexec's or srun's, and MPICH would prefer it.
  variables.erase("PMI_FD");
  return variables;
}

// A scheduler may signal every process of the job, also while the worker still loads LibTorch.
std::vector<int> Planner::ignored_signals() const {
  return job_.kind == Job::Kind::kWorker ? std::vector{SIGUSR1, SIGUSR2} : std::vector<int>{};
}

}  // namespace dtrain::launch
