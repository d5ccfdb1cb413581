#include "launcher/agent/agent_core.h"

#include <csignal>
#include <cstring>

#include "dtrain/signals.h"
#include "dtrain/text.h"
#include "launcher/plan/resolve.h"

namespace dtrain::launch::agent {
namespace {

using namespace std::chrono_literals;

constexpr Duration kBetweenMeasurements = 50ms;
constexpr Duration kTimeForCollectives = 500ms;
constexpr Duration kTimeForStacks = 2s;

}  // namespace

void Core::on_command(const NodeCommand& command) {
  std::visit([this](const auto& one) { handle(one); }, command);
}

void Core::on_report(const keeper::Report& report) {
  const bool outlives_attempts = std::holds_alternative<keeper::TemplateGone>(report);
  std::visit(
      [&](const auto& one) {
        if (outlives_attempts || (has_ranks_ && one.attempt == placement_.attempt)) handle(one);
      },
      report);
}

void Core::forget_ranks() {
  has_ranks_ = false;
  asked_ = Depth::kProgress;
  measure_at_ = kNever;
}

void Core::handle(const StartRanks& start) {
  placement_ = start.placement;
  has_ranks_ = true;
  has_killed_ = swallows_sigterm_ = false;
  lingering_.clear();
  asked_ = Depth::kProgress;
  measure_at_ = kNever;
  mention_templates_end();
  actions_.emplace_back(Launch{start, std::exchange(needs_template_, false)});
}

void Core::mention_templates_end() {
  if (!templates_end_.empty())
    actions_.emplace_back(
        Say{std::exchange(templates_end_, "") + "; the next attempt gets a new one"});
}

void Core::handle(const StandBy& stand_by) {
  if (has_ranks_) return;
  templates_end_.clear();
  actions_.emplace_back(WarmUp{stand_by, std::exchange(needs_template_, false)});
}

void Core::handle(const SignalRanks& signal) {
  request(keeper::Signal{.signal = signal.signal, .needs_handler = true});
}

// An inspection that is under way serves all who ask for no more than it finds.
void Core::handle(const InspectRanks& inspect) {
  if (std::exchange(has_been_inspected_, true)) mention_templates_end();
  if (inspect.depth == Depth::kProgress) {
    actions_.emplace_back(ReportProgress{});
  } else if (inspect.depth > asked_) {
    asked_ = inspect.depth;
    actions_.emplace_back(AskProbes{asked_});
  }
}

void Core::on_asked(bool has_probes, Time now) {
  const bool wants_stacks = asked_ == Depth::kStacks;
  stack_bytes_ = 0;
  force_at_ = wants_stacks ? now + (kTimeForStacks / 2) : kNever;
  answers_due_at_ = now + (wants_stacks ? kTimeForStacks : kTimeForCollectives);
  measure_at_ = now + kBetweenMeasurements;
  if (!has_probes) report_answers();
}

void Core::on_tick(Time now) {
  if (now < measure_at_) return;
  measure_at_ = kNever;
  if (now >= force_at_) {
    force_at_ = kNever;
    actions_.emplace_back(ForceStacks{});
  }
  actions_.emplace_back(MeasureAnswers{});
}

// Python marks no end to a dump, so it is complete when every file has one and has stopped growing.
void Core::on_answers_measured(std::size_t bytes, bool all_have_answered, Time now) {
  const bool has_grown = std::exchange(stack_bytes_, bytes) != bytes;
  if ((all_have_answered && !has_grown) || now >= answers_due_at_) return report_answers();
  measure_at_ = now + kBetweenMeasurements;
}

void Core::report_answers() {
  measure_at_ = kNever;
  actions_.emplace_back(ReportProgress{std::exchange(asked_, Depth::kProgress)});
}

void Core::on_lingering(int local_rank, bool does) {
  does ? void(lingering_.insert(local_rank)) : void(lingering_.erase(local_rank));
  request(keeper::Lingers{local_rank, does});
}

void Core::handle(const StopRanks& stop) {
  const bool must_kill = stop.after_failure && swallows_sigterm_;
  if (must_kill && lingering_.empty()) return handle(KillRanks{stop.attempt});
  has_killed_ = has_killed_ || must_kill;
  actions_.emplace_back(OrderStop{stop.after_failure ? StopOrder::kAtOnce : StopOrder::kSaveFirst});
  request(keeper::Stop{stop.attempt, must_kill ? SIGKILL : stop.signal, stop.after_success});
}

void Core::handle(const KillRanks& kill) {
  has_killed_ = true;
  request(keeper::Kill{kill.attempt});
}

void Core::handle(const keeper::Started& started) {
  report(RankStarted{started.attempt, placement_.first_rank + started.local_rank, started.pid});
}

void Core::handle(const keeper::NotStarted& failed) {
  const RankEnd end{
      .exit_code = failed.error == ENOENT ? kExitNotFound : kExitCannotExecute,
      .start_error = strf("{}: {}", in_quotes(options_.program), std::strerror(failed.error))};
  report(RankEnded{failed.attempt, placement_.first_rank + failed.local_rank, end});
}

void Core::handle(const keeper::Exited& exited) {
  actions_.emplace_back(ReportExit{exited.local_rank, exited.wait_status, !has_killed_});
}

void Core::handle(const keeper::Paused& paused) {
  report(RankPaused{paused.attempt, placement_.first_rank + paused.local_rank, paused.signal});
}

void Core::handle(const keeper::SignalHeld& held) {
  actions_.emplace_back(
      Say{strf("rank {} has no handler for {}, and gets that signal only if it installs one",
               placement_.first_rank + held.local_rank, signal_name(held.signal))});
}

void Core::handle(const keeper::TemplateGone& gone) {
  needs_template_ = gone.had_worked;
  const std::string reason = printable(gone.reason);
  actions_.emplace_back(ReleaseTemplate{});
  // A scheduler that stops the job signals the template too, and then no attempt follows. So this
  // is told only once the job is seen to go on.
  has_been_inspected_ = false;
  if (gone.had_worked) templates_end_ = reason;
  if (!gone.had_worked) actions_.emplace_back(Say{cannot_fork_note(reason)});
}

void Core::handle(const keeper::Leftovers& leftovers) {
  const std::set<std::string> names(leftovers.names.begin(), leftovers.names.end());
  actions_.emplace_back(
      Say{strf("ending {} that the ranks left behind on {}: {}",
               count_of(std::ssize(leftovers.names), "process"), printable(options_.host),
               in_quotes(join({names.begin(), names.end()}, ", ")))});
  report(LeftoversEnded{leftovers.attempt, leftovers.names});
}

void Core::handle(const keeper::StillWriting& writing) {
  report(StillWriting{writing.attempt,
                      writing.local_rank < 0
                          ? "a process that the ranks left behind on " + printable(options_.host)
                          : strf("rank {}", placement_.first_rank + writing.local_rank)});
}

// The ranks are released first, so that the supervisor hears of their last snapshot in time.
void Core::handle(const keeper::Quiet& quiet) {
  forget_ranks();
  actions_.emplace_back(ReleaseRanks{});
  report(NodeQuiet{quiet.attempt});
}

}  // namespace dtrain::launch::agent
