#include "launcher/agent/agent.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>

#include <boost/asio/post.hpp>
#include <nlohmann/json.hpp>

#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "launcher/network/addresses.h"
#include "launcher/plan/frameworks.h"
#include "launcher/plan/resolve.h"
#include "runtime/channel.h"
#include "runtime/rank_environment.h"
#include "runtime/session/claim.h"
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

StoreRoute route_for(const Reach& reach, const StartRanks& start) {
  const std::string own = own_address(reach, start.outside_address);
  StoreRoute route{own == reach.own_address ? reach.coordinator : own, reach.port,
                   interface_of(own), start.rank_zero};
  if (route.rank_zero.address.empty()) route.rank_zero.address = route.address;
  return route;
}

// Behind ssh our input is a pipe, and only the launcher's output tells of its terminal.
Keyboard::Borrowers borrowers_for(const Job& job, const Console& console) {
  if (!job.options().stdin_rank) return Keyboard::Borrowers::kNone;
  const bool is_typed = job.request.host_name.empty() ? ::isatty(STDIN_FILENO) != 0
                                                      : console.terminal(Stream::kErr).has_value();
  return is_typed ? Keyboard::Borrowers::kAll : Keyboard::Borrowers::kDebuggers;
}

}  // namespace

Agent::Agent(asio::io_context& io, const KeeperProcess& keeper, Console& console, const Job& job,
             LeaseFeed& lease)
    : io_(io),
      console_(console),
      job_(job),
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
      snapshots_(snapshot_callbacks()),
      copies_(snapshots_, {job.rendezvous().secret, job.machine.cores}, snapshot_callbacks().post,
              [this](const runtime::CopyReport& report) { report_soon(report); }),
      channels_(io, {std::bind_front(&Agent::on_rank_message, this),
                     std::bind_front(&Agent::on_client_gone, this)}),
      keyboard_(
          channels_, borrowers_for(job, console),
          [this](bool is_used) { report_soon(NodePrompting{core_.placement().attempt, is_used}); }),
      standbys_(io, console, standby_callbacks()),
      alarm_(io),
      report_alarm_(io) {
  if ((job.runs_python && job.forks) || (job.has_probe() && PythonSupport::fits_file_limit())) {
    python_.emplace();
  } else if (job.runs_python && job.has_probe()) {
    console.say("the ranks run without the probe, since `ulimit -f` is too small for it");
  }
  snapshots_.guard_saves_with(lease.fence());
  std::vector<UniqueFd> descriptors;
  descriptors.push_back(lease.take_keepers_end());
  tell_keeper(keeper::WatchLease{}, std::move(descriptors));
}

void Agent::attach(Reach reach, Callbacks callbacks) {
  reach_ = std::move(reach);
  callbacks_ = std::move(callbacks);
}

void Agent::detach(const std::function<void()>& on_quiet,
                   std::function<void(const std::string&)> on_broken) {
  health_check_.reset();
  snapshots_.abandon_saves();
  copies_.abandon_all();
  standbys_.end_attempt();
  callbacks_ = {[on_quiet](const NodeReport& report) {
                  if (std::holds_alternative<NodeQuiet>(report)) on_quiet();
                },
                std::move(on_broken)};
  core_.has_ranks() ? execute(KillRanks{core_.placement().attempt}) : on_quiet();
}

runtime::SnapshotStore::Callbacks Agent::snapshot_callbacks() {
  return {.send = [this](int client, const Json& reply) { channels_.send(client, reply); },
          .on_ready = [this](const auto& ready) { report_soon(SnapshotReport(ready)); },
          .on_save_ended = [this](const auto& end) { report_soon(SnapshotReport(end)); },
          .on_save_wanted = [this](const auto& wish) { report_soon(SnapshotReport(wish)); },
          .post = [this](auto action) { asio::post(io_, std::move(action)); },
          .on_open =
              [this](const std::string& key, const fs::path& folder, const fs::path& metrics,
                     bool is_home) {
                const auto offer = copies_.on_open(key, folder, metrics, is_home);
                return offer ? wire::encode(*offer) : "";
              },
          .on_closed = [this](const std::string& series) { copies_.on_closed(series); }};
}

Standbys::Callbacks Agent::standby_callbacks() {
  return {.plan_next = [this](int local_rank) { return plan(next_placement_, local_rank); },
          .has_stepped = [this](int local_rank) { return progress_[local_rank].step > 0; },
          .tell_keeper = std::bind_front(&Agent::tell_keeper, this),
          .on_ready =
              [this](int local_rank, int pid, std::int64_t bytes) {
                const Placement& now = core_.placement();
                report_soon(StandbyReady{now.attempt, now.first_rank + local_rank, pid, bytes});
              },
          .on_imports =
              [this](const std::vector<std::string>& modules, std::int64_t bytes) {
                const Placement& now = core_.placement();
                if (now.node_rank == 0 && job_.rendezvous().may_have_spares())
                  report_soon(RankImports{now.attempt, modules, bytes});
              }};
}

void Agent::check_health(const StartRanks& start) {
  const LaunchOptions& options = job_.options();
  health_check_ = std::make_unique<ShellCommand>(
      io_, options.health_check, whole_environment(options.env), "",
      from_seconds(options.hook_timeout), [this, start](const std::string& problem) {
        health_check_.reset();
        if (!problem.empty()) return callbacks_.on_broken("its health check " + problem);
        core_.on_command(start);
        act();
      });
}

/// The attempt has no ranks here yet. Returns whether the command was about those.
bool Agent::answer_while_checking(const NodeCommand& command) {
  return std::visit(
      [this]<class Command>(const Command& one) {
        if constexpr (std::is_same_v<Command, InspectRanks>) {
          report_soon(RanksInspected{one.attempt, one.depth});
          return true;
        } else if constexpr (std::is_same_v<Command, StopRanks> ||
                             std::is_same_v<Command, KillRanks>) {
          health_check_.reset();
          report_soon(NodeQuiet{one.attempt});
          return true;
        }
        return std::is_same_v<Command, SignalRanks> || std::is_same_v<Command, ProfileRanks> ||
               std::is_same_v<Command, StandBy>;
      },
      command);
}

void Agent::execute(const NodeCommand& command) {
  if (const auto* const start = std::get_if<StartRanks>(&command);
      start != nullptr && !job_.options().health_check.empty())
    return check_health(*start);
  if (health_check_ && answer_while_checking(command)) return;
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
  const std::string type = message.at("type");
  const int attempt = core_.placement().attempt;
  if (type == "restored")
    return report_soon(runtime::RestoreEnded{attempt, message.at("accepted")});
  if (auto report = report_in(message, attempt, core_.placement().first_rank + local_rank))
    return report_soon(std::move(*report));
  snapshots_.on_message(client, message);
  if (ranks_.empty()) return;
  LocalRank& rank = rank_at(local_rank);
  rank.probes().on_message(client, channels_.process_of(client), message);
  if (type == "error") {
    rank.on_error(runtime::error_in(message));
  } else if (type == "lost_peer") {
    rank.on_lost_peer(message.at("silent") == true ? RankEnd::LostPeer::kSilent
                                                   : RankEnd::LostPeer::kGone);
    // The probe has a connection of its own, so its later message may have been read first.
    if (rank.probes().ending() && !rank.has_ended())
      report_soon(RankFailing{attempt, rank.plan().rank, rank.foreseen_end()});
  } else if (type == "ending" && !rank.has_ended()) {
    report_soon(RankFailing{attempt, rank.plan().rank, rank.foreseen_end()});
    set_lingering(local_rank, true);
  } else if (type == "exiting") {
    set_lingering(local_rank, false);
  } else if (type == "importing" || type == "imported") {
    standbys_.on_message(local_rank, channels_.process_of(client), message);
  } else if (type == "prompt") {
    rank.output().show_prompts();
    keyboard_.on_prompt(client, local_rank, message.at("kind"));
  } else if (type == "profiled") {
    report_profile(local_rank, message.value("file", ""), message.value("problem", ""));
  } else if (type == "framework") {
    send_variables(client, local_rank, message.at("name"));
  } else if (type == "preemptible") {
    core_.on_sigterm_swallowed();
  }
}

void Agent::send_variables(int client, int local_rank, const std::string& name) {
  const auto framework =
      static_cast<Framework>(std::ranges::find(kFrameworkNames, name) - kFrameworkNames.begin());
  channels_.send(
      client, {{"type", "variables"},
               {"values", late_variables(framework, job_, core_.placement(), store_, local_rank)}});
}

void Agent::on_client_gone(int client) {
  snapshots_.on_client_gone(client);
  keyboard_.on_gone(client);
  for (const auto& rank : ranks_) {
    const std::optional<int> pid = rank->probes().on_gone(client);
    const auto& ending = rank->probes().ending();
    if (!pid || pid == rank->pid() || !ending || ending->client != client) continue;
    report_soon(RankFailing{core_.placement().attempt, rank->plan().rank, std::nullopt});
    set_lingering(rank->plan().rank - core_.placement().first_rank, false);
  }
}

void Agent::set_lingering(int local_rank, bool does) {
  core_.on_lingering(local_rank, does);
  act();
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

void Agent::release_output() {
  core_.forget_ranks();
  standbys_.end_attempt();
  template_output_.reset();
  ranks_.clear();
}

void Agent::perform(const agent::Launch& launch) {
  const StartRanks& start = launch.start;
  const int attempt = start.placement.attempt;
  ranks_.clear();
  store_ = route_for(reach_, start);
  next_placement_ = start.placement;
  ++next_placement_.attempt;
  next_placement_.replay_until = 0;
  copies_.begin_attempt(start.recoveries);
  standbys_.begin_attempt(start.may_restart);
  channels_.begin_attempt(attempt, own_address(reach_, start.outside_address));
  snapshots_.begin_attempt(
      {attempt, start.keeps_snapshots, job_.paths.run_dir, start.known_checkpoints,
       job_.options().mirror.empty() ? fs::path() : RunDirectory(job_.paths.run_dir).outbox()});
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
  // A rank does not inherit that descriptor of mpiexec's or srun's, and MPICH would prefer it.
  variables.erase("PMI_FD");
  return variables;
}

// A scheduler may signal every process of the job, also while the worker still loads LibTorch.
std::vector<int> Agent::ignored_signals() const {
  return job_.kind == Job::Kind::kWorker ? std::vector{SIGUSR1, SIGUSR2} : std::vector<int>{};
}

void Agent::start_template() {
  const RankPlan plan = plan_template(job_, store_);
  tell_keeper(
      keeper::StartTemplate{job_.runs_python ? python_->template_command(job_) : plan.command,
                            whole_environment(plan.variables), ignored_signals()},
      template_output_.emplace(io_, OutputTargets{console_}, plan, make_stream_ends(console_, plan))
          .take_descriptors());
}

PlannedRank Agent::plan(const Placement& placement, int local_rank) const {
  RankPlan plan = plan_rank(job_, placement, store_, local_rank);
  plan.variables[kProgressVariable] = progress_.variable_for(local_rank);
  plan.variables[runtime::kChannelVariable] = channels_.variable_for(placement.attempt, local_rank);
  plan.variables[runtime::kLaunchVariable] =
      strf("{}:{:08x}", placement.launch, runtime::crc32_of(join(job_.request.target, "\n")));
  if (placement.replay_until > 0)
    plan.variables[kReplayVariable] = to_text({{"until", placement.replay_until}});
  const bool has_probe = job_.has_probe() && python_;
  if (has_probe) plan.variables["DTRAIN_STACKS_FILE"] = plan.stacks_file();
  if (has_probe && job_.keeps_standby())
    plan.variables["DTRAIN_NOTES_IMPORTS"] = join(job_.options().preload, ",");
  keeper::Start start{placement.attempt,
                      local_rank,
                      {plan.arguments, plan.variables, plan.cpus},
                      plan.command,
                      whole_environment(plan.variables),
                      ignored_signals()};
  if (has_probe) python_->hook_into(start.environment);
  return {std::move(plan), std::move(start)};
}

void Agent::start_rank(const OutputTargets& targets, int local_rank) {
  PlannedRank planned = plan(core_.placement(), local_rank);
  std::optional<StreamEnds> ends = standbys_.promote(planned);
  auto& [rank_plan, start] = planned;
  if (!ends) ends = make_stream_ends(console_, rank_plan);
  progress_.clear(local_rank);
  ranks_.push_back(std::make_unique<LocalRank>(io_, targets, job_, std::move(rank_plan),
                                               std::move(*ends), progress_[local_rank],
                                               std::bind_front(&ChannelServer::send, &channels_)));
  tell_keeper(start, ranks_.back()->output().take_descriptors());
}

void Agent::perform(const SnapshotCommand& command) {
  std::visit([this](const auto& one) { snapshots_.execute(one); }, command);
  if (const auto* const commit = std::get_if<runtime::CommitSnapshot>(&command))
    copies_.on_committed(commit->id);
}

void Agent::perform(const runtime::CopyCommand& command) {
  if (const auto* const list = std::get_if<runtime::ListHoldings>(&command))
    copies_.serve(own_address(reach_, list->outside_address), job_.paths.run_dir);
  copies_.execute(command);
}

void Agent::perform(const agent::WarmUp& warm_up) {
  if (core_.has_ranks()) return standbys_.expect_restart();
  const auto& [placement, imports, outside_address] = warm_up.stand_by;
  store_ = route_for(reach_, {.outside_address = outside_address});
  next_placement_ = placement;
  if (job_.keeps_standby() && python_)
    standbys_.stand_by(job_.ranks, imports.modules, imports.memory_bytes);
  try {
    if (warm_up.with_template) start_template();
  } catch (const std::system_error& error) {
    callbacks_.on_broken(strf("it cannot start its template: {}", error.what()));
  }
}

void Agent::perform(const agent::OrderStop& stop) {
  standbys_.end_attempt();
  for (int local_rank = 0; local_rank < job_.ranks; ++local_rank)
    progress_[local_rank].stop_order = stop.order;
}

void Agent::perform(NodeReport report) {
  const int first_rank = core_.placement().first_rank;
  if (auto* const started = std::get_if<RankStarted>(&report)) {
    LocalRank& rank = rank_at(started->rank - first_rank);
    rank.on_started(started->pid);
    standbys_.on_started(started->rank - first_rank);
    started->log_dir = rank.plan().log_dir;
  } else if (const auto* const paused = std::get_if<RankPaused>(&report)) {
    rank_at(paused->rank - first_rank).on_paused(paused->signal != 0);
  }
  callbacks_.on_report(report);
}

void Agent::perform(const agent::ReportExit& exit) {
  if (exit.wait_status != 0) channels_.drain();  // it may have said why
  send_reports();
  LocalRank& rank = rank_at(exit.local_rank);
  RankEnd end = rank.on_exited(exit.wait_status);
  // A shell reports the death of the program that it wraps as 128 + the signal.
  end.killed_for_memory =
      end.status() == 128 + SIGKILL && exit.may_be_for_memory && oom_->explains(rank.pid());
  callbacks_.on_report(RankEnded{core_.placement().attempt, rank.plan().rank, end});
}

void Agent::perform(const agent::AskProbes& ask) {
  if (ask.depth == Depth::kCollectives) gpus_.refresh();
  bool may_answer = gpus_.is_reading();
  for (const auto& rank : ranks_) may_answer = rank->probes().ask(ask.depth) || may_answer;
  core_.on_asked(may_answer, Clock::now());
}

void Agent::perform(const agent::ForceStacks& /*force*/) {
  for (const auto& rank : ranks_) rank->probes().force_stacks();
}

void Agent::perform(const agent::MeasureAnswers& /*measure*/) {
  std::size_t bytes = 0;
  bool all_have_answered = !gpus_.is_reading();
  for (const auto& rank : ranks_) {
    bytes += rank->probes().stack_bytes();
    all_have_answered = all_have_answered && rank->probes().has_answered();
  }
  core_.on_answers_measured(bytes, all_have_answered, Clock::now());
}

void Agent::perform(const agent::ReportProgress& progress) {
  // Imports and compilation are silent, so until the job first shows progress, being busy is
  // enough.
  const bool cpu_counts = std::ranges::none_of(
      ranks_, [](const auto& rank) { return rank->activity().has_shown_progress(Clock::now()); });
  RanksInspected report{core_.placement().attempt, progress.depth};
  for (int local_rank = 0; local_rank < std::ssize(ranks_); ++local_rank) {
    LocalRank& rank = rank_at(local_rank);
    if (rank.has_ended()) continue;
    RankProgress& seen = report.ranks.emplace_back(rank.inspect(progress.depth, cpu_counts));
    seen.is_attended = seen.is_attended || keyboard_.is_attended(local_rank);
    seen.standby_bytes = standbys_.memory_of(local_rank);
    if (progress.depth == Depth::kProgress) continue;
    rank.probes().take_answers(seen);
    seen.gpu = gpus_.use_of(rank.pid());
  }
  callbacks_.on_report(report);
}

void Agent::perform(const ProfileRanks& profile) {
  for (int local_rank = 0; local_rank < std::ssize(ranks_); ++local_rank) {
    LocalRank& rank = rank_at(local_rank);
    if (!profile.ranks.empty() && std::ranges::count(profile.ranks, rank.plan().rank) == 0)
      continue;
    if (rank.probes().pid() == 0) {
      report_profile(local_rank, "", "it runs no Python with the probe in it");
    } else if (progress_[local_rank].steps_to_profile == 0) {
      progress_[local_rank].steps_to_profile = profile.steps;
    }
  }
}

void Agent::report_profile(int local_rank, const std::string& file, const std::string& problem) {
  const RankPlan& rank = rank_at(local_rank).plan();
  report_soon(RankProfiled{core_.placement().attempt, rank.rank, job_.machine.host,
                           file.empty() ? fs::path() : fs::absolute(rank.log_dir / file), problem});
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
