#include "launcher/agent/agent.h"

#include <algorithm>
#include <csignal>
#include <cstring>
#include <set>

#include "dtrain/text.h"
#include "launcher/network/addresses.h"
#include "launcher/plan/resolve.h"
#include "runtime/wire.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

// Nobody asked for the logs in a temporary folder, and that may be in memory.
constexpr std::uint64_t kTemporaryLogBytes = 32 << 20;

// A node that shares the coordinator's machine got there over loopback, which is no use to others.
StoreRoute route_for(const Reach& reach, const std::string& outside_address) {
  if (is_loopback(reach.own_address) && !outside_address.empty()) {
    return {outside_address, reach.port, interface_of(outside_address)};
  }
  return {reach.coordinator, reach.port, interface_of(reach.own_address)};
}

}  // namespace

Agent::Agent(asio::io_context& io, const KeeperProcess& keeper, Console& console, const Job& job,
             Reach reach, Callbacks callbacks)
    : io_(io),
      console_(console),
      job_(job),
      reach_(std::move(reach)),
      callbacks_(std::move(callbacks)),
      keeper_(
          io, keeper.connect(),
          [this](std::string_view message, const std::vector<UniqueFd>&) {
            std::visit(
                [this](const auto& report) {
                  const bool outlives_attempts =
                      std::is_same_v<decltype(report), const keeper::TemplateGone&>;
                  if (outlives_attempts ||
                      (report.attempt == placement_.attempt && !ranks_.empty()))
                    handle(report);
                },
                wire::decode<keeper::Report>(message));
          },
          [this] {
            release_output();
            callbacks_.on_broken("its keeper process has ended");
          }),
      progress_(job.ranks),
      needs_template_(job.forks),
      stacks_alarm_(io) {
  if (job.runs_python) python_.emplace();
  if (job.options().max_restarts > 0 || job.rendezvous().nodes.min < job.rendezvous().nodes.max)
    snapshots_.emplace(kSnapshotFileName, "");
}

void Agent::execute(const NodeCommand& command) {
  std::visit([this](const auto& message) { handle(message); }, command);
}

void Agent::follow_terminal_size() {
  for (const auto& rank : ranks_) rank->output().follow_terminal_size();
  tell_keeper(keeper::Signal{SIGWINCH});
}

void Agent::run_no_longer_than(Time deadline) {
  tell_keeper(keeper::Deadline{std::chrono::nanoseconds(deadline.time_since_epoch()).count()});
}

void Agent::release_output() {
  stacks_alarm_.cancel();
  template_output_.reset();
  ranks_.clear();
}

void Agent::handle(const StartRanks& start) {
  stacks_alarm_.cancel();
  ranks_.clear();
  placement_ = start.placement;
  store_ = route_for(reach_, start.outside_address);
  oom_.emplace();
  try {
    if (std::exchange(needs_template_, false)) start_template();
    const OutputTargets targets = output_targets();
    for (int local_rank = 0; local_rank < job_.ranks; ++local_rank) start_rank(targets, local_rank);
  } catch (const std::system_error& error) {
    tell_keeper(keeper::Kill{placement_.attempt});
    callbacks_.on_broken(
        strf("it cannot start {}: {}", count_of(job_.ranks, "rank"), error.what()));
  }
}

OutputTargets Agent::output_targets() const {
  const bool is_limited = job_.paths.is_temporary && !job_.paths.logs_by_local_rank;
  OutputTargets targets{console_, is_limited ? std::optional(kTemporaryLogBytes) : std::nullopt};
  const PerStream<std::vector<std::string>> filters{job_.options().duplicate_stdout_filters,
                                                    job_.options().duplicate_stderr_filters};
  for (const Stream stream : kStreams) {
    if (filters[stream].empty()) continue;
    LogFile file(
        job_.paths.attempt_logs(placement_.attempt) / strf("filtered_{}.log", name_of(stream)),
        std::nullopt, [this](const std::string& message) { console_.say(message); });
    targets.filtered[stream] = std::make_shared<FilteredLog>(std::move(file), filters[stream]);
  }
  return targets;
}

Environment Agent::whole_environment(Environment variables) const {
  variables.insert(job_.machine.environment.begin(), job_.machine.environment.end());
  variables.erase(kSecretVariable);
  return variables;
}

void Agent::start_template() {
  const RankPlan plan = plan_template(job_, store_);
  tell_keeper(keeper::StartTemplate{python_ ? python_->template_command(job_) : plan.command,
                                    whole_environment(plan.variables)},
              template_output_.emplace(io_, OutputTargets{console_}, plan).take_descriptors());
}

void Agent::start_rank(const OutputTargets& targets, int local_rank) {
  RankPlan plan = plan_rank(job_, placement_, store_, local_rank);
  plan.variables[kProgressVariable] = progress_.assign(local_rank);
  if (snapshots_) plan.variables[kSnapshotVariable] = strf("{}:{}", local_rank, snapshots_->path());
  if (python_) plan.variables["DTRAIN_STACKS_FILE"] = plan.stacks_file();
  keeper::Start start{placement_.attempt,
                      local_rank,
                      {plan.arguments, plan.variables, plan.cpus},
                      plan.command,
                      whole_environment(plan.variables)};
  if (python_) python_->hook_into(start.environment);
  ranks_.push_back(std::make_unique<LocalRank>(io_, targets, std::move(plan), progress_[local_rank],
                                               job_.kind == Job::Kind::kWorker));
  tell_keeper(start, ranks_.back()->output().take_descriptors());
}

void Agent::handle(const SignalRanks& signal) { tell_keeper(keeper::Signal{signal.signal}); }

void Agent::handle(const InspectRanks& inspect) {
  std::vector<LocalRank*> asked;
  for (int local_rank = 0; inspect.with_stacks && local_rank < std::ssize(ranks_); ++local_rank) {
    if (!rank_at(local_rank).prepare_for_stacks()) continue;
    asked.push_back(&rank_at(local_rank));
    tell_keeper(keeper::Signal{SIGURG, local_rank});
  }
  if (asked.empty()) return report_inspection(inspect.with_stacks);
  await_stacks(std::move(asked), Clock::now() + 2s, 0);
}

// Python marks no end to a dump, so it is complete when every file has one and has stopped growing.
void Agent::await_stacks(std::vector<LocalRank*> asked, Time deadline, std::size_t bytes_before) {
  stacks_alarm_.set_in(50ms, [this, asked = std::move(asked), deadline, bytes_before] {
    std::size_t bytes = 0;
    bool all_answered = true;
    for (const LocalRank* rank : asked) {
      const std::size_t size = rank->stacks().size();
      bytes += size;
      all_answered = all_answered && (size > 0 || rank->has_ended());
    }
    if ((all_answered && bytes == bytes_before) || Clock::now() >= deadline)
      return report_inspection(true);
    await_stacks(asked, deadline, bytes);
  });
}

void Agent::report_inspection(bool with_stacks) {
  // Imports and compilation are silent, so until the job first shows progress, being busy is
  // enough.
  const bool cpu_counts =
      std::ranges::none_of(ranks_, [](const auto& rank) { return rank->has_shown_progress(); });
  RanksInspected report{placement_.attempt, with_stacks};
  for (const auto& rank : ranks_) {
    if (rank->has_ended()) continue;
    report.ranks.push_back(rank->inspect(cpu_counts));
    if (with_stacks) report.ranks.back().stacks = rank->stacks();
  }
  callbacks_.on_report(report);
}

void Agent::handle(const StopRanks& stop) {
  for (int local_rank = 0; local_rank < job_.ranks; ++local_rank)
    progress_[local_rank].stop_order =
        stop.after_failure ? StopOrder::kAtOnce : StopOrder::kSaveFirst;
  tell_keeper(keeper::Stop{stop.attempt, stop.signal});
}

void Agent::handle(const KillRanks& kill) {
  oom_.reset();  // every SIGKILL from here on is ours
  tell_keeper(keeper::Kill{kill.attempt});
}

void Agent::handle(const keeper::Started& started) {
  LocalRank& rank = rank_at(started.local_rank);
  rank.on_started(started.pid);
  callbacks_.on_report(
      RankStarted{started.attempt, rank.plan().rank, started.pid, rank.plan().log_dir});
}

void Agent::handle(const keeper::NotStarted& failed) {
  const RankPlan& plan = rank_at(failed.local_rank).plan();
  const RankEnd end{
      .exit_code = failed.error == ENOENT ? kExitNotFound : kExitCannotExecute,
      .start_error = strf("{}: {}", in_quotes(plan.command[0]), std::strerror(failed.error))};
  callbacks_.on_report(RankEnded{failed.attempt, plan.rank, end});
}

void Agent::handle(const keeper::Exited& exited) {
  LocalRank& rank = rank_at(exited.local_rank);
  RankEnd end = rank.on_exited(exited.wait_status);
  // A shell reports the death of the program that it wraps as 128 + the signal.
  end.killed_for_memory = end.status() == 128 + SIGKILL && oom_ && oom_->explains(rank.pid());
  callbacks_.on_report(RankEnded{exited.attempt, rank.plan().rank, end});
}

void Agent::handle(const keeper::Paused& paused) {
  LocalRank& rank = rank_at(paused.local_rank);
  rank.on_paused(paused.signal != 0);
  callbacks_.on_report(RankPaused{paused.attempt, rank.plan().rank, paused.signal});
}

void Agent::handle(const keeper::SignalHeld&) {}
void Agent::handle(const keeper::TemplateGone& gone) {
  template_output_.reset();
  needs_template_ = gone.had_worked;
  const std::string reason = printable(gone.reason);
  console_.say(gone.had_worked ? reason + "; the next attempt gets a new one"
                               : cannot_fork_note(reason));
}

void Agent::handle(const keeper::Leftovers& leftovers) {
  const std::set<std::string> names(leftovers.names.begin(), leftovers.names.end());
  console_.say(strf("ending {} that the ranks left behind on {}: {}",
                    count_of(std::ssize(leftovers.names), "process"), printable(job_.machine.host),
                    in_quotes(join({names.begin(), names.end()}, ", "))));
}

void Agent::handle(const keeper::Quiet& quiet) {
  stacks_alarm_.cancel();
  ranks_.clear();
  callbacks_.on_report(NodeQuiet{quiet.attempt});
}

void Agent::tell_keeper(const keeper::Request& request, std::vector<UniqueFd> descriptors) {
  keeper_.send(wire::encode(request), std::move(descriptors));
}

}  // namespace dtrain::launch
