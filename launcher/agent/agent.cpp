#include "launcher/agent/agent.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>

#include <boost/asio/post.hpp>

#include "dtrain/overloaded.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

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
      keeper_(io, keeper.connect(), frames_of<keeper::Report>([this](const keeper::Report& report) {
                core_.on_report(report);
                act();
              }),
              [this] {
                release_output();
                callbacks_.on_broken("its keeper process has ended");
              }),
      progress_(job.ranks),
      mover_(runtime::make_mover([&io](auto action) { asio::post(io, std::move(action)); },
                                 job.rendezvous().secret, job.machine.cores)),
      state_(*mover_,
             {std::bind_front(&ChannelServer::reply, &channels_),
              std::bind_front(&Agent::report_soon, this)},
             std::bind_front(&Agent::report_soon, this)),
      channels_(io, {std::bind_front(&Agent::on_request, this),
                     std::bind_front(&Agent::on_probes_message, this),
                     std::bind_front(&Agent::on_client_gone, this)}),
      planner_(job, console, progress_, channels_),
      keyboard_(
          channels_, borrowers_for(job, console),
          [this](bool is_used) { report_soon(NodePrompting{core_.placement().attempt, is_used}); }),
      standbys_(io, console, standby_callbacks()),
      alarm_(io),
      report_alarm_(io) {
  state_.store().guard_saves_with(lease.fence());
  tell_keeper(keeper::WatchLease{}, descriptors_of(lease.take_keepers_end()));
}

void Agent::attach(Reach reach, Callbacks callbacks) {
  planner_.set_reach(std::move(reach));
  callbacks_ = std::move(callbacks);
}

void Agent::detach(const std::function<void()>& on_quiet,
                   std::function<void(const std::string&)> on_broken) {
  health_check_.reset();
  state_.abandon_all();
  standbys_.end_attempt();
  callbacks_ = {[on_quiet](const NodeReport& report) {
                  if (std::holds_alternative<NodeQuiet>(report)) on_quiet();
                },
                std::move(on_broken)};
  core_.has_ranks() ? execute(KillRanks{core_.placement().attempt}) : on_quiet();
}

Standbys::Callbacks Agent::standby_callbacks() {
  return {.plan_next =
              [this](int local_rank) { return planner_.plan_rank(next_placement_, local_rank); },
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
      io_, options.health_check, planner_.whole_environment(options.env), "",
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
               std::is_same_v<Command, StandBy> || std::is_same_v<Command, ExpectRestart>;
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

void Agent::on_request(int client, int local_rank, const runtime::channel::Request& request) {
  const int attempt = core_.placement().attempt;
  if (const auto* const restored = std::get_if<runtime::channel::Restored>(&request))
    report_soon(runtime::RestoreEnded{attempt, restored->is_accepted});
  state_.store().on_request(client, request);
  if (ranks_.empty()) return;
  LocalRank& rank = rank_at(local_rank);
  if (const auto* const error = std::get_if<RecordedError>(&request)) rank.on_error(*error);
  if (const auto* const lost = std::get_if<runtime::channel::LostPeer>(&request)) {
    rank.on_lost_peer(lost->is_silent ? RankEnd::LostPeer::kSilent : RankEnd::LostPeer::kGone);
    // The probe has a connection of its own, so its later message may have been read first.
    if (rank.probes().ending() && !rank.has_ended())
      report_soon(RankFailing{attempt, rank.plan().rank, rank.foreseen_end()});
  }
}

void Agent::on_probes_message(int client, int local_rank, const probe::Message& message) {
  const Placement& place = core_.placement();
  std::visit(
      [&]<class Kind>(const Kind& one) {
        if constexpr (std::is_constructible_v<NodeReport, Kind>) {
          Kind report = one;
          report.attempt = place.attempt;
          report.rank = place.first_rank + local_rank;
          report_soon(std::move(report));
        }
      },
      message);
  if (ranks_.empty()) return;
  LocalRank& rank = rank_at(local_rank);
  const int pid = channels_.process_of(client);
  rank.probes().on_message(client, pid, message);
  const Overloaded handle{
      [&](const probe::Ending&) {
        if (rank.has_ended()) return;
        report_soon(RankFailing{place.attempt, rank.plan().rank, rank.foreseen_end()});
        set_lingering(local_rank, true);
      },
      [&](const probe::Exiting&) { set_lingering(local_rank, false); },
      [&](const probe::Import& import) { standbys_.on_import(local_rank, pid, import); },
      [&](const probe::Prompt& prompt) {
        rank.output().show_prompts();
        keyboard_.on_prompt(client, local_rank, prompt.kind);
      },
      [&](const probe::Profiled& done) { report_profile(local_rank, done.file, done.problem); },
      [&](const probe::Uses& uses) {
        channels_.send(client, planner_.late_variables(uses.framework, place, local_rank));
      },
      [&](const probe::SwallowsSigterm&) { core_.on_sigterm_swallowed(); },
      [](const auto&) {}};
  std::visit(handle, message);
}

void Agent::on_client_gone(int client) {
  state_.store().on_client_gone(client);
  keyboard_.on_gone(client);
  for (const auto& rank : ranks_) {
    const std::optional<int> pid = rank->probes().on_gone(client);
    if (!pid || pid == rank->pid() || !rank->probes().has_ended(client)) continue;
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
  planner_.route_to_store(start.rank_zero);
  next_placement_ = start.placement;
  ++next_placement_.attempt;
  next_placement_.replay_until = 0;
  standbys_.begin_attempt(start.may_restart);
  channels_.begin_attempt(attempt, planner_.own_address());
  state_.begin_attempt(
      {attempt, start.keeps_snapshots, job_.paths.run_dir, start.known_checkpoints,
       job_.options().mirror.empty() ? fs::path() : RunDirectory(job_.paths.run_dir).outbox()},
      start.recoveries);
  oom_.emplace();
  try {
    if (launch.with_template) start_template();
    const OutputTargets targets = planner_.output_targets(attempt);
    for (int local_rank = 0; local_rank < job_.ranks; ++local_rank) start_rank(targets, local_rank);
  } catch (const std::system_error& error) {
    tell_keeper(keeper::Kill{attempt});
    callbacks_.on_broken(
        strf("it cannot start {}: {}", count_of(job_.ranks, "rank"), error.what()));
  }
}

void Agent::start_template() {
  const auto [plan, start] = planner_.plan_template();
  tell_keeper(
      start,
      template_output_.emplace(io_, OutputTargets{console_}, plan, make_stream_ends(console_, plan))
          .take_descriptors());
}

void Agent::start_rank(const OutputTargets& targets, int local_rank) {
  PlannedRank planned = planner_.plan_rank(core_.placement(), local_rank);
  std::optional<StreamEnds> ends = standbys_.promote(planned);
  auto& [rank_plan, start] = planned;
  if (!ends) ends = make_stream_ends(console_, rank_plan);
  progress_.clear(local_rank);
  ranks_.push_back(std::make_unique<LocalRank>(
      io_, targets, job_, std::move(rank_plan), std::move(*ends), progress_[local_rank],
      [this](int client, const Json& message) { channels_.send(client, message); }));
  tell_keeper(start, ranks_.back()->output().take_descriptors());
}

void Agent::perform(const runtime::CopyCommand& command) {
  if (std::holds_alternative<runtime::ListHoldings>(command))
    state_.serve(planner_.own_address(), job_.paths.run_dir);
  state_.execute(command);
}

void Agent::perform(const agent::WarmUp& warm_up) {
  const auto& [placement, imports] = warm_up.stand_by;
  planner_.route_to_store({});
  next_placement_ = placement;
  if (planner_.can_keep_standby())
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

void Agent::perform(const agent::MeasureAnswers& /*measure*/) {
  const auto [bytes, all_have_answered] = inspector_.measure_answers();
  core_.on_answers_measured(bytes, all_have_answered, Clock::now());
}

void Agent::perform(const agent::ReportProgress& progress) {
  callbacks_.on_report(inspector_.report(core_.placement().attempt, progress.depth));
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
  keeper_.send(request, std::move(descriptors));
}

}  // namespace dtrain::launch
