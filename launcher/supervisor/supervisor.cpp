#include "launcher/supervisor/supervisor.h"

#include <algorithm>
#include <csignal>

#include "dtrain/signals.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

// `timeout` and some schedulers signal a process and then its group. That is not a second Ctrl-C.
constexpr Duration kEcho = 20ms;

constexpr Duration kYoung = 1s;
constexpr int kImmediateRestarts = 5;
constexpr Duration kFirstBackoff = 50ms;

}  // namespace

void Supervisor::start(Time now) { start_attempt(now); }

void Supervisor::on_report(NodeId node, const NodeReport& report, Time now) {
  if (attempt_) attempt_->on_report(node, report, now);
  advance(now);
}

void Supervisor::on_node_lost(NodeId node, const std::string& reason, Time now) {
  if (restart_at_ != kNever) return finish();
  if (attempt_) attempt_->on_node_lost(node, reason, now);
  advance(now);
}

void Supervisor::on_interrupt(int signal, Time now) {
  if (interrupt_ != 0) {
    const bool is_from_keyboard = signal == SIGINT || signal == SIGQUIT;
    if (attempt_ && is_from_keyboard && now - interrupted_at_ >= kEcho) attempt_->kill(now);
    return;
  }
  if (!attempt_ && restart_at_ == kNever) return;
  interrupt_ = signal;
  interrupted_at_ = now;
  actions_.emplace_back(Record{"interrupted", attempts_ - 1, {{"signal", signal_name(signal)}}});
  if (!attempt_) {
    actions_.emplace_back(Say{"stopped by " + signal_name(signal)});
    failure_.reset();  // already told, and a restart was due
    return finish();
  }
  actions_.emplace_back(Say{strf("stopping on {}; the ranks have {} to end{}", signal_name(signal),
                                 format_seconds(to_seconds(options_.timeouts.grace)),
                                 signal == SIGINT ? " (Ctrl-C again kills them now)" : "")});
  attempt_->stop(signal, now);
}

void Supervisor::forward(int signal) {
  if (attempt_) attempt_->forward(signal);
}

void Supervisor::on_tick(Time now) {
  if (attempt_) attempt_->on_tick(now);
  if (now >= restart_at_) start_attempt(now);
  advance(now);
}

Time Supervisor::deadline() const { return attempt_ ? attempt_->deadline() : restart_at_; }

void Supervisor::start_attempt(Time now) {
  restart_at_ = kNever;
  attempt_started_ = now;
  actions_.emplace_back(ResetStore{});
  world_size_ =
      attempt_.emplace(attempts_++, options_.nodes, options_.timeouts, actions_, now).world_size();
}

void Supervisor::advance(Time now) {
  if (!attempt_ || !attempt_->is_over()) return;
  failure_ = attempt_->failure();
  succeeded_ = attempt_->has_succeeded();
  attempt_.reset();
  // A scheduler signals every process at once, and a rank's end can arrive before our own signal.
  if (failure_ && interrupt_ != 0 && failure_->exit_code == 128 + interrupt_) failure_.reset();
  if (!failure_) return finish();

  actions_.emplace_back(Record{"attempt_failed",
                               attempts_ - 1,
                               {{"rank", failure_->rank},
                                {"host", failure_->host},
                                {"kind", name_of(failure_->kind)},
                                {"detail", failure_->detail()}}});
  if (failure_->permanent || interrupt_ != 0 || attempts_ > options_.max_restarts) return finish();
  const Duration backoff = next_backoff(now);
  actions_.emplace_back(
      Say{strf("rank {} on {} {}; restart {} of {}{}", failure_->rank, printable(failure_->host),
               failure_->detail(), attempts_, options_.max_restarts,
               backoff > 0s ? " in " + format_seconds(to_seconds(backoff)) : "")});
  restart_at_ = now + backoff;
  if (backoff == 0s) start_attempt(now);
}

Duration Supervisor::next_backoff(Time now) {
  young_deaths_ = now - attempt_started_ < kYoung ? young_deaths_ + 1 : 0;
  if (young_deaths_ <= kImmediateRestarts) return 0s;
  const int doublings = std::min(young_deaths_ - kImmediateRestarts - 1, 30);
  return std::min(kFirstBackoff * (1 << doublings), options_.max_backoff);
}

void Supervisor::finish() {
  restart_at_ = kNever;
  Verdict verdict{.restarts = attempts_ - 1, .world_size = world_size_, .failure = failure_};
  if (failure_) {
    verdict.status = Verdict::Status::kFailed;
    verdict.exit_code = failure_->exit_code;
  } else if (!succeeded_) {
    verdict.status = Verdict::Status::kStopped;
    verdict.exit_code = 128 + interrupt_;
  }
  actions_.emplace_back(
      Record{"job_finished",
             attempts_ - 1,
             {{"status", name_of(verdict.status)}, {"exit_code", verdict.exit_code}}});
  actions_.emplace_back(Finish{std::move(verdict)});
}

}  // namespace dtrain::launch
