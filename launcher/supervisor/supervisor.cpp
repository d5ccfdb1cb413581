#include "launcher/supervisor/supervisor.h"

#include <csignal>

#include "dtrain/signals.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

// `timeout` and some schedulers signal a process and then its group. That is not a second Ctrl-C.
constexpr Duration kEcho = std::chrono::milliseconds(20);

}  // namespace

void Supervisor::start(Time now) { start_attempt(now); }

void Supervisor::on_report(NodeId node, const NodeReport& report, Time now) {
  if (attempt_) attempt_->on_report(node, report, now);
  advance(now);
}

void Supervisor::on_node_lost(NodeId node, const std::string& reason, Time now) {
  if (attempt_) attempt_->on_node_lost(node, reason, now);
  advance(now);
}

void Supervisor::on_interrupt(int signal, Time now) {
  if (!attempt_) return;
  if (interrupt_ == 0) {
    interrupt_ = signal;
    interrupted_at_ = now;
    actions_.emplace_back(
        Record{"interrupted", attempt_->number(), {{"signal", signal_name(signal)}}});
    actions_.emplace_back(
        Say{strf("stopping on {}; the ranks have {} to end{}", signal_name(signal),
                 format_seconds(to_seconds(options_.timeouts.grace)),
                 signal == SIGINT ? " (Ctrl-C again kills them now)" : "")});
    attempt_->stop(signal, now);
  } else if ((signal == SIGINT || signal == SIGQUIT) && now - interrupted_at_ >= kEcho) {
    attempt_->kill(now);
  }
}

void Supervisor::on_tick(Time now) {
  if (attempt_) attempt_->on_tick(now);
  advance(now);
}

Time Supervisor::deadline() const { return attempt_ ? attempt_->deadline() : kNever; }

void Supervisor::start_attempt(Time /*now*/) {
  actions_.emplace_back(ResetStore{});
  world_size_ =
      attempt_.emplace(attempts_++, options_.nodes, options_.timeouts, actions_).world_size();
}

void Supervisor::advance(Time now) {
  if (!attempt_ || !attempt_->is_over()) return;
  const std::optional<Failure> failure = attempt_->failure();
  succeeded_ = attempt_->has_succeeded();
  attempt_.reset();
  if (failure) {
    actions_.emplace_back(Record{"attempt_failed",
                                 attempts_ - 1,
                                 {{"rank", failure->rank},
                                  {"host", failure->host},
                                  {"kind", name_of(failure->kind)},
                                  {"detail", failure->detail()}}});
  }
  if (!failure || failure->permanent || interrupt_ != 0 || attempts_ > options_.max_restarts)
    return finish(failure);
  actions_.emplace_back(
      Say{strf("rank {} on {} {}; restart {} of {}", failure->rank, printable(failure->host),
               failure->detail(), attempts_, options_.max_restarts)});
  start_attempt(now);
}

void Supervisor::finish(std::optional<Failure> failure) {
  Verdict verdict{
      .restarts = attempts_ - 1, .world_size = world_size_, .failure = std::move(failure)};
  if (verdict.failure) {
    verdict.status = Verdict::Status::kFailed;
    verdict.exit_code = verdict.failure->exit_code;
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
