#include "launcher/agent/agent.h"

#include <algorithm>
#include <csignal>

#include <boost/asio/post.hpp>
#include <nlohmann/json.hpp>

#include "dtrain/text.h"
#include "launcher/network/addresses.h"
#include "launcher/plan/resolve.h"
#include "runtime/channel.h"
#include "runtime/wire.h"

namespace dtrain::launch {
namespace {

// Nobody asked for the logs in a temporary folder, and that may be in memory.
constexpr std::uint64_t kTemporaryLogBytes = 32 << 20;

// A node that shares the coordinator's machine got there over loopback, which is no use to others.
std::string own_address(const Reach& reach, const std::string& outside_address) {
  return is_loopback(reach.own_address) && !outside_address.empty() ? outside_address
                                                                    : reach.own_address;
}

StoreRoute route_for(const Reach& reach, const std::string& outside_address) {
  const std::string own = own_address(reach, outside_address);
  return {own == reach.own_address ? reach.coordinator : own, reach.port, interface_of(own)};
}

}  // namespace

Agent::Agent(asio::io_context& io, const KeeperProcess& keeper, Console& console, const Job& job,
             Reach reach, Callbacks callbacks)
    : io_(io),
      console_(console),
      job_(job),
      reach_(std::move(reach)),
      callbacks_(std::move(callbacks)),
      core_({job.forks, job.machine.host,
             job.runner.empty() ? job.request.target.at(0) : job.runner.native()}),
      keeper_(
          io, keeper.connect(),
          [this](std::string_view message, const std::vector<UniqueFd>&) {
            core_.on_report(wire::decode<keeper::Report>(message));
            act();
          },
          [this] {
            release_output();
            callbacks_.on_broken("its keeper process has ended");
          }),
      progress_(job.ranks),
      snapshots_({.send = [this](int client, const Json& reply) { channels_.send(client, reply); },
                  .on_ready = [this](const auto& ready) { report_soon(SnapshotReport(ready)); },
                  .on_save_ended = [this](const auto& end) { report_soon(SnapshotReport(end)); },
                  .post = [this](auto action) { asio::post(io_, std::move(action)); }}),
      channels_(io, {std::bind_front(&Agent::on_rank_message, this),
                     [this](int client) { snapshots_.on_client_gone(client); }}),
      alarm_(io),
      report_alarm_(io) {
  if (job.runs_python) python_.emplace();
  if (job.options().max_restarts > 0 || job.rendezvous().nodes.min < job.rendezvous().nodes.max)
    old_snapshots_.emplace(kOldSnapshotFileName, "");
}

void Agent::execute(const NodeCommand& command) {
  core_.on_command(command);
  act();
}

// An action can cause a command at once, whose own actions must wait their turn.
void Agent::act() {
  if (std::exchange(is_acting_, true)) return;
  for (std::vector<agent::Action> actions; !(actions = core_.take_actions()).empty();) {
    for (const agent::Action& action : actions)
      std::visit([this](const auto& one) { perform(one); }, action);
  }
  is_acting_ = false;
  alarm_.set(core_.deadline(), [this] {
    core_.on_tick(Clock::now());
    act();
  });
}

void Agent::on_rank_message(int client, int local_rank, const Json& message) {
  if (message.at("type") == "error") {
    rank_at(local_rank).on_error(runtime::error_in(message));
  } else if (message.at("type") == "restored") {
    report_soon(runtime::RestoreEnded{core_.placement().attempt, message.at("accepted")});
  } else {
    snapshots_.on_message(client, message);
  }
}

// The answer to a report may come at once, and the store is in the middle of something.
void Agent::report_soon(NodeReport report) {
  unsent_reports_.push_back(std::move(report));
  report_alarm_.set(Time(), [this] { send_reports(); });
}

void Agent::send_reports() {
  for (const NodeReport& report : std::exchange(unsent_reports_, {})) callbacks_.on_report(report);
}

void Agent::follow_terminal_size() {
  for (const auto& rank : ranks_) rank->output().follow_terminal_size();
  tell_keeper(keeper::Signal{SIGWINCH});
}

void Agent::run_no_longer_than(Time deadline) {
  tell_keeper(keeper::Deadline{std::chrono::nanoseconds(deadline.time_since_epoch()).count()});
}

void Agent::release_output() {
  core_.forget_ranks();
  template_output_.reset();
  ranks_.clear();
}

void Agent::perform(const agent::Launch& launch) {
  const StartRanks& start = launch.start;
  const int attempt = start.placement.attempt;
  ranks_.clear();
  store_ = route_for(reach_, start.outside_address);
  channels_.begin_attempt(attempt, own_address(reach_, start.outside_address));
  snapshots_.begin_attempt(
      {attempt, start.keeps_snapshots, job_.paths.run_dir, start.known_checkpoints});
  oom_.emplace();
  try {
    if (launch.with_template) start_template();
    const OutputTargets targets = output_targets();
    for (int local_rank = 0; local_rank < job_.ranks; ++local_rank) start_rank(targets, local_rank);
  } catch (const std::system_error& error) {
    tell_keeper(keeper::Kill{attempt});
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
    LogFile file(job_.paths.attempt_logs(core_.placement().attempt) /
                     strf("filtered_{}.log", name_of(stream)),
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

// A scheduler may signal every process of the job, also while the worker still loads LibTorch.
std::vector<int> Agent::ignored_signals() const {
  return job_.kind == Job::Kind::kWorker ? std::vector{SIGUSR1, SIGUSR2} : std::vector<int>{};
}

void Agent::start_template() {
  const RankPlan plan = plan_template(job_, store_);
  tell_keeper(keeper::StartTemplate{python_ ? python_->template_command(job_) : plan.command,
                                    whole_environment(plan.variables), ignored_signals()},
              template_output_.emplace(io_, OutputTargets{console_}, plan).take_descriptors());
}

void Agent::start_rank(const OutputTargets& targets, int local_rank) {
  RankPlan plan = plan_rank(job_, core_.placement(), store_, local_rank);
  plan.variables[kProgressVariable] = progress_.assign(local_rank);
  plan.variables[runtime::kChannelVariable] = channels_.variable_for(local_rank);
  if (old_snapshots_)
    plan.variables[kOldSnapshotVariable] = strf("{}:{}", local_rank, old_snapshots_->path());
  if (python_) plan.variables["DTRAIN_STACKS_FILE"] = plan.stacks_file();
  keeper::Start start{core_.placement().attempt,
                      local_rank,
                      {plan.arguments, plan.variables, plan.cpus},
                      plan.command,
                      whole_environment(plan.variables),
                      ignored_signals()};
  if (python_) python_->hook_into(start.environment);
  ranks_.push_back(std::make_unique<LocalRank>(io_, targets, std::move(plan), progress_[local_rank],
                                               job_.kind == Job::Kind::kWorker));
  tell_keeper(start, ranks_.back()->output().take_descriptors());
}

void Agent::perform(const SnapshotCommand& command) {
  std::visit([this](const auto& one) { snapshots_.execute(one); }, command);
}

void Agent::perform(const agent::OrderStop& stop) {
  for (int local_rank = 0; local_rank < job_.ranks; ++local_rank)
    progress_[local_rank].stop_order = stop.order;
}

void Agent::perform(NodeReport report) {
  const int first_rank = core_.placement().first_rank;
  if (auto* const started = std::get_if<RankStarted>(&report)) {
    LocalRank& rank = rank_at(started->rank - first_rank);
    rank.on_started(started->pid);
    started->log_dir = rank.plan().log_dir;
  } else if (const auto* const paused = std::get_if<RankPaused>(&report)) {
    rank_at(paused->rank - first_rank).on_paused(paused->signal != 0);
  }
  callbacks_.on_report(report);
}

void Agent::perform(const agent::ReportExit& exit) {
  if (exit.wait_status != 0) channels_.drain();  // it may have said why
  LocalRank& rank = rank_at(exit.local_rank);
  RankEnd end = rank.on_exited(exit.wait_status);
  // A shell reports the death of the program that it wraps as 128 + the signal.
  end.killed_for_memory =
      end.status() == 128 + SIGKILL && exit.may_be_for_memory && oom_->explains(rank.pid());
  callbacks_.on_report(RankEnded{core_.placement().attempt, rank.plan().rank, end});
}

void Agent::perform(const agent::PrepareStacks& /*prepare*/) {
  std::vector<int> able;
  for (int local_rank = 0; local_rank < std::ssize(ranks_); ++local_rank) {
    if (rank_at(local_rank).prepare_for_stacks()) able.push_back(local_rank);
  }
  core_.on_stacks_prepared(able, Clock::now());
}

void Agent::perform(const agent::MeasureStacks& measure) {
  std::size_t bytes = 0;
  bool all_have_answered = true;
  for (const int local_rank : measure.local_ranks) {
    const std::size_t size = rank_at(local_rank).stacks().size();
    bytes += size;
    all_have_answered = all_have_answered && (size > 0 || rank_at(local_rank).has_ended());
  }
  core_.on_stacks_measured(bytes, all_have_answered, Clock::now());
}

void Agent::perform(const agent::ReportProgress& progress) {
  // Imports and compilation are silent, so until the job first shows progress, being busy is
  // enough.
  const bool cpu_counts =
      std::ranges::none_of(ranks_, [](const auto& rank) { return rank->has_shown_progress(); });
  RanksInspected report{core_.placement().attempt, progress.with_stacks};
  for (const auto& rank : ranks_) {
    if (rank->has_ended()) continue;
    report.ranks.push_back(rank->inspect(cpu_counts));
    if (progress.with_stacks) report.ranks.back().stacks = rank->stacks();
  }
  callbacks_.on_report(report);
}

void Agent::perform(const agent::ReleaseRanks& /*release*/) {
  ranks_.clear();
  channels_.drain();
  send_reports();
}

void Agent::tell_keeper(const keeper::Request& request, std::vector<UniqueFd> descriptors) {
  keeper_.send(wire::encode(request), std::move(descriptors));
}

}  // namespace dtrain::launch
