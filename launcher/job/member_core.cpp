#include "launcher/job/member_core.h"

#include "dtrain/error.h"
#include "dtrain/signals.h"
#include "dtrain/text.h"

namespace dtrain::launch::member {

void Core::on_connected(Time now) {
  asked_at_ = now;
  send(options_.hello);
}

bool Core::on_message(const protocol::ToAgent& message, Time now) {
  if (has_ended_) return true;
  const bool needs_lease = std::holds_alternative<protocol::Pong>(message) ||
                           std::holds_alternative<NodeCommand>(message);
  if (lease_ ? std::holds_alternative<protocol::Welcome>(message) : needs_lease) return false;
  std::visit([&](const auto& one) { handle(one, now); }, message);
  return true;
}

void Core::handle(const protocol::Welcome& welcome, Time now) {
  lease_.emplace(from_seconds(welcome.heartbeat_timeout), asked_at_.value_or(now));
  ping_at_ = now;
  actions_.emplace_back(Join{welcome});
  actions_.emplace_back(RunUntil{lease_->expiry()});
}

void Core::handle(const protocol::Refusal& refusal, Time /*now*/) {
  give_up(strf("the coordinator at {} refused this node: {}", options_.coordinator,
               printable(refusal.reason)),
          kExitBadInput);
}

void Core::handle(const protocol::Pong& pong, Time /*now*/) {
  lease_->renew(Time(Duration(pong.sent_at)));
  actions_.emplace_back(RunUntil{lease_->expiry()});
}

void Core::handle(const NodeCommand& command, Time now) {
  // After a freeze, a command may have waited in the socket while the job went on without us.
  if (now >= lease_->expiry()) return on_tick(now);
  actions_.emplace_back(command);
}

// An agent that ssh started leaves the talking to its launcher.
void Core::handle(const protocol::Notice& notice, Time /*now*/) {
  if (!options_.hello.came_through_ssh) say(printable(notice.text));
}

void Core::handle(const protocol::Farewell& farewell, Time /*now*/) {
  const Verdict& verdict = farewell.verdict;
  actions_.emplace_back(ReleaseOutput{});
  if (!options_.hello.came_through_ssh) {
    if (verdict.failure) say(describe(*verdict.failure, verdict.restarts));
    if (verdict.status == Verdict::Status::kStopped && !interrupt_)
      say(strf("the job was stopped by {} on another node", signal_name(verdict.exit_code - 128)));
  }
  end(verdict);
}

void Core::on_closed(const std::string& reason, bool is_final) {
  if (lease_) {
    return give_up(strf("lost the coordinator at {} ({}); this node's ranks are killed",
                        options_.coordinator, reason),
                   1);
  }
  give_up(strf("cannot join the coordinator at {}: {}{}", options_.coordinator, reason,
               options_.hello.came_through_ssh
                   ? "; open that port, or name a reachable address with --master-addr"
                   : ""),
          is_final ? kExitBadInput : 1);
}

void Core::on_report(const NodeReport& report) {
  if (!has_ended_) send(report);
}

void Core::on_broken(const std::string& reason, int exit_code, Time now) {
  // The keeper ends by itself when the lease runs out, and may be the first to notice.
  if (lease_ && now >= lease_->expiry()) on_tick(now);
  if (has_ended_) return;
  send(protocol::Broken{reason});
  give_up(exit_code == kExitBadInput ? reason : "this node is lost: " + reason, exit_code);
}

void Core::on_interrupt(int signal, Time now) {
  if (has_ended_) return;
  if (!lease_ || (interrupt_ && interrupt_->is_escalated_by(signal, now)))
    return end({.status = Verdict::Status::kStopped, .exit_code = 128 + signal});
  if (interrupt_) return;
  interrupt_ = {signal, now};
  say(strf("stopping on {}", signal_name(signal)));
  send(protocol::Interrupted{signal});
}

void Core::on_tick(Time now) {
  if (now < deadline()) return;
  if (!lease_) return on_closed("it does not answer", /*is_final=*/false);
  if (now >= lease_->expiry()) {
    return on_closed("no answer for " + format_seconds(to_seconds(lease_->term())),
                     /*is_final=*/false);
  }
  ping_at_ = now + lease_->ping_interval();
  send(protocol::Ping{now.time_since_epoch().count()});
}

Time Core::deadline() const {
  if (has_ended_ || !asked_at_) return kNever;
  return lease_ ? std::min(ping_at_, lease_->expiry()) : *asked_at_ + options_.patience;
}

void Core::give_up(const std::string& why, int exit_code) {
  if (has_ended_) return;
  say(why);
  const Failure failure{.kind = FailureKind::kRendezvous,
                        .rank = std::nullopt,
                        .host = options_.hello.host,
                        .how = why};
  end({.status = Verdict::Status::kFailed, .exit_code = exit_code, .failure = failure});
}

void Core::end(const Verdict& verdict) {
  has_ended_ = true;
  actions_.emplace_back(End{verdict});
}

}  // namespace dtrain::launch::member
