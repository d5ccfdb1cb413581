#include "launcher/supervisor/supervisor.h"

#include <algorithm>
#include <csignal>

#include "dtrain/error.h"
#include "dtrain/signals.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

constexpr Duration kYoung = 1s;
constexpr int kImmediateRestarts = 5;
constexpr Duration kFirstBackoff = 50ms;

// While nodes are missing, say so soon after a change, and now and then.
constexpr Duration kTellAfterChange = 1s;
constexpr Duration kTellAgain = 30s;

Failure gathering_failure(std::string how, int exit_code) {
  return {.kind = FailureKind::kRendezvous,
          .rank = std::nullopt,
          .how = std::move(how),
          .exit_code = exit_code};
}

}  // namespace

Supervisor::Supervisor(SupervisorOptions options, Time now)
    : options_(std::move(options)),
      roster_(options_.membership.min_nodes, options_.membership.max_nodes,
              options_.membership.expected),
      watchdog_(options_.hangs),
      commits_(options_.known_checkpoints, actions_),
      ledger_(now),
      phase_began_(now),
      not_before_(now),
      tell_at_(now + kTellAfterChange) {}

std::optional<std::string> Supervisor::on_join(const Node& node, Time now) {
  if (is_ending_ || interrupt_) return "the job is ending";
  if (auto refusal = roster_.add(node)) return refusal;
  const MembershipOptions& membership = options_.membership;
  if (membership.max_nodes > 1) record("node_joined", {{"host", node.host}, {"ranks", node.ranks}});
  last_join_ = now;
  tell_at_ = std::min(tell_at_, now + kTellAfterChange);
  if (attempt_ && attempt_->node_count() < membership.max_nodes) {
    grow_at_ = std::min(grow_at_,
                        roster_.size() >= membership.max_nodes ? now : now + membership.last_call);
  } else if (attempt_) {
    actions_.emplace_back(Say{printable(node.host) + " has joined, and stands by as a spare"});
  }
  advance(now);
  return std::nullopt;
}

void Supervisor::on_report(NodeId node, const NodeReport& report, Time now) {
  const auto* const ended = std::get_if<RankEnded>(&report);
  if (attempt_ && ended != nullptr && ended->attempt == attempt_->number() && ended->rank == 0 &&
      ended->end.work) {
    ledger_.note_work(*ended->end.work, now);
  }
  if (const auto* const snapshot = std::get_if<SnapshotReport>(&report);
      snapshot != nullptr && !has_ended_)
    commits_.on_report(node, *snapshot);
  if (attempt_) attempt_->on_report(node, report, now);
  advance(now);
}

void Supervisor::on_node_lost(NodeId node, const std::string& reason, Time now) {
  if (has_ended_) return;
  commits_.on_node_lost(node);
  on_node_broken(node, reason, now);
}

void Supervisor::on_node_broken(NodeId node, const std::string& reason, Time now) {
  if (has_ended_) return;
  leavers_.erase(node);
  if (const auto lost = roster_.remove(node); lost && options_.membership.max_nodes > 1) {
    actions_.emplace_back(Say{strf("lost the node {}: {}", printable(lost->host), reason)});
    record("node_lost", {{"host", lost->host}, {"detail", reason}});
    tell_at_ = now + kTellAfterChange;
  }
  if (attempt_) attempt_->on_node_lost(node, reason, now);
  advance(now);
}

void Supervisor::on_node_interrupted(NodeId node, int signal, Time now) {
  if (is_ending_ || interrupt_) return;
  const bool is_needed = attempt_ && attempt_->includes(node);
  if (is_needed && roster_.size() <= options_.membership.min_nodes && !leavers_.contains(node))
    return on_interrupt(signal, now);
  const auto leaver = roster_.remove(node);
  if (!leaver) return;
  leavers_[node] = signal;
  actions_.emplace_back(
      Say{strf("{} is leaving the job on {}", printable(leaver->host), signal_name(signal))});
  record("node_left", {{"host", leaver->host}});
  if (is_needed) attempt_->stop(SIGTERM, now);
  advance(now);
}

void Supervisor::on_interrupt(int signal, Time now) {
  if (has_ended_) return;
  if (interrupt_) {
    if (!interrupt_->is_escalated_by(signal, now)) return;
    if (attempt_) return attempt_->kill(now);
    commits_.give_up("it was interrupted");
    return advance(now);
  }
  interrupt_ = {signal, now};
  record("interrupted", {{"signal", signal_name(signal)}});
  if (is_ending_) {
    actions_.emplace_back(Say{"the job ends once its checkpoint is saved (Ctrl-C gives that up)"});
    return;
  }
  if (!attempt_) {
    actions_.emplace_back(Say{"stopped by " + signal_name(signal)});
    finish(std::nullopt);
    return advance(now);
  }
  actions_.emplace_back(Say{strf("stopping on {}; the ranks have {} to end{}", signal_name(signal),
                                 format_seconds(to_seconds(options_.timeouts.grace)),
                                 signal == SIGINT ? " (Ctrl-C again kills them now)" : "")});
  attempt_->stop(signal, now);
}

void Supervisor::forward(int signal) {
  if (attempt_) attempt_->forward(signal);
}

int Supervisor::profile(std::int64_t steps, const std::vector<int>& ranks) {
  if (!attempt_) return 0;
  if (std::ranges::all_of(ranks, [this](int rank) { return rank < world_size_; }))
    attempt_->profile(steps, ranks);
  return world_size_;
}

void Supervisor::abandon(const std::string& problems, Time now) {
  if (is_ending_ || attempts_ > 0) return;
  finish(gathering_failure(problems, kExitBadInput));
  advance(now);
}

void Supervisor::on_tick(Time now) {
  if (attempt_) attempt_->on_tick(now);
  advance(now);
}

Time Supervisor::deadline() const {
  if (has_ended_) return kNever;
  if (saves_due_at_ != kNever) return saves_due_at_;
  if (attempt_) return std::min(attempt_->deadline(), grow_at_);
  if (roster_.size() >= nodes_needed()) return start_time();
  return std::min(tell_at_, phase_began_ + options_.membership.join_timeout);
}

void Supervisor::advance(Time now) {
  if (has_ended_) return;
  if (now >= saves_due_at_) commits_.give_up("it took too long");
  if (attempt_ && now >= grow_at_) {
    grow_at_ = kNever;
    // Once a rank has finished, the job is about to, and starting over would only lose its work.
    if (attempt_->is_in_full_swing() && roster_.size() > attempt_->node_count()) {
      actions_.emplace_back(
          Say{strf("growing to {}", count_of(std::ssize(roster_.line_up()), "node"))});
      attempt_->stop(SIGTERM, now);
    }
  }
  if (attempt_ && attempt_->is_over()) end_attempt(now);
  if (!commits_.is_saving()) saves_due_at_ = kNever;
  if (!is_ending_) dismiss_leavers(now);
  if (!attempt_ && !is_ending_) gather(now);
  if (is_ending_ && save_snapshots(now)) conclude(now);
}

/// Returns whether that is done. Ranks that have succeeded have saved all that they wanted to.
bool Supervisor::save_snapshots(Time now) {
  if (!succeeded_) commits_.save_all();
  if (!commits_.is_saving()) return true;
  saves_due_at_ = std::min(saves_due_at_, now + options_.timeouts.save);
  return false;
}

void Supervisor::start_attempt(Time now) {
  const std::vector<Node> nodes = roster_.line_up();
  const bool keeps_snapshots = commits_.would_keep_snapshots(nodes);
  if (!keeps_snapshots && !save_snapshots(now)) return;
  const int number = options_.first_attempt + attempts_++;
  phase_began_ = now;
  saves_due_at_ = kNever;
  actions_.emplace_back(ResetStore{});
  ledger_.begin_attempt(number, now);
  commits_.begin_attempt(number, nodes);
  StartRanks start{{.attempt = number}, keeps_snapshots, commits_.known()};
  start.may_restart = restarts_ < options_.max_restarts ||
                      options_.membership.min_nodes < options_.membership.max_nodes;
  attempt_.emplace(std::move(start), nodes, options_.timeouts, watchdog_, actions_, now);
  world_size_ = attempt_->world_size();
}

int Supervisor::nodes_needed() const {
  const MembershipOptions& membership = options_.membership;
  return std::max(membership.min_nodes,
                  attempts_ == 0 ? static_cast<int>(membership.expected.size()) : 0);
}

Time Supervisor::start_time() const {
  const MembershipOptions& membership = options_.membership;
  const bool more_may_come = roster_.size() < membership.max_nodes && membership.expected.empty();
  return more_may_come ? std::max(not_before_, last_join_ + membership.last_call) : not_before_;
}

void Supervisor::gather(Time now) {
  const MembershipOptions& membership = options_.membership;
  if (roster_.size() >= nodes_needed()) {
    if (now >= start_time()) start_attempt(now);
  } else if (attempts_ > 0 && !membership.nodes_can_return) {
    finish(gathering_failure("too few nodes are left: " + roster_.describe(nodes_needed()), 1));
  } else if (now >= phase_began_ + membership.join_timeout) {
    finish(gathering_failure(
        strf("after {}, only {}", format_seconds(to_seconds(membership.join_timeout)),
             roster_.describe(nodes_needed())),
        1));
  } else if (now >= tell_at_) {
    tell_at_ = now + kTellAgain;
    actions_.emplace_back(
        Say{"waiting: " + roster_.describe(nodes_needed()), /*to_all_nodes=*/true});
  }
}

void Supervisor::end_attempt(Time now) {
  std::optional<Failure> failure = attempt_->failure();
  succeeded_ = attempt_->has_succeeded();
  young_deaths_ = failure && now - phase_began_ < kYoung ? young_deaths_ + 1 : 0;
  attempt_.reset();
  phase_began_ = now;
  tell_at_ = now + kTellAfterChange;
  grow_at_ = kNever;
  // A scheduler signals every process at once, and a rank's end can arrive before our own signal.
  if (failure && interrupt_ && failure->exit_code == 128 + interrupt_->signal) failure.reset();
  if (failure) {
    ledger_.note_failure(*failure);
    record("attempt_failed", {{"rank", failure->rank.value_or(0)},
                              {"host", failure->host},
                              {"kind", name_of(failure->kind)},
                              {"detail", failure->detail()}});
  }
  if (succeeded_ || interrupt_) return finish(failure);
  if (failure) plan_restart(*failure, now);
}

void Supervisor::plan_restart(const Failure& failure, Time now) {
  const MembershipOptions& membership = options_.membership;
  const bool has_enough_nodes = roster_.size() >= membership.min_nodes;
  if (failure.kind == FailureKind::kNodeLost && has_enough_nodes) {
    actions_.emplace_back(
        Say{strf("going on with {}", count_of(std::ssize(roster_.line_up()), "node")),
            /*to_all_nodes=*/true});
    return;
  }
  if (failure.permanent || restarts_ == options_.max_restarts ||
      (!has_enough_nodes && !membership.nodes_can_return))
    return finish(failure);
  const int doublings = std::min(young_deaths_ - kImmediateRestarts - 1, 30);
  const Duration backoff =
      doublings < 0 ? 0s : std::min(kFirstBackoff * (1 << doublings), options_.max_backoff);
  not_before_ = now + backoff;
  actions_.emplace_back(Say{
      strf("{} {}; restart {} of {}{}", failure.subject(), failure.detail(), ++restarts_,
           options_.max_restarts, backoff > 0s ? " in " + format_seconds(to_seconds(backoff)) : ""),
      /*to_all_nodes=*/true});
}

// A leaver holds a part of the last snapshot, so it stays until that is on the disk.
void Supervisor::dismiss_leavers(Time now) {
  std::erase_if(leavers_, [this, now](const auto& leaver) {
    if (commits_.took_part(leaver.first) && (attempt_ || !save_snapshots(now))) return false;
    actions_.emplace_back(
        Dismiss{leaver.first, verdict(Verdict::Status::kStopped, 128 + leaver.second)});
    return true;
  });
}

Verdict Supervisor::verdict(Verdict::Status status, int exit_code) const {
  return {
      .status = status, .exit_code = exit_code, .restarts = restarts_, .world_size = world_size_};
}

void Supervisor::finish(std::optional<Failure> failure) {
  is_ending_ = true;
  failure_ = std::move(failure);
}

void Supervisor::conclude(Time now) {
  has_ended_ = true;
  Verdict result = failure_     ? verdict(Verdict::Status::kFailed, failure_->exit_code)
                   : succeeded_ ? verdict(Verdict::Status::kSucceeded, 0)
                                : verdict(Verdict::Status::kStopped, 128 + interrupt_->signal);
  result.failure = failure_;
  result.accounts = ledger_.close(now);
  record("job_finished", {{"status", name_of(result.status)}, {"exit_code", result.exit_code}});
  actions_.emplace_back(Finish{std::move(result)});
}

void Supervisor::record(const std::string& event, Record::Fields fields) {
  actions_.emplace_back(
      Record{event, options_.first_attempt + std::max(attempts_ - 1, 0), std::move(fields)});
}

}  // namespace dtrain::launch
