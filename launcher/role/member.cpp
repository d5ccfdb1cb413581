#include "launcher/role/member.h"

#include "dtrain/error.h"
#include "dtrain/signals.h"
#include "dtrain/text.h"

namespace dtrain::launch::member {

Verdict failed_node(const std::string& host, const std::string& why, int exit_code) {
  const Failure failure{
      .kind = FailureKind::kRendezvous, .rank = std::nullopt, .host = host, .how = why};
  return {.status = Verdict::Status::kFailed, .exit_code = exit_code, .failure = failure};
}

void Core::on_connected(const std::string& ranks_address, Time now) {
  protocol::Hello& hello = options_.hello;
  hello.ranks_address = ranks_address;
  if (hello.handover)
    hello.handover->succession.seconds_since_heard += to_seconds(now - options_.began_at);
  terms_ = {options_.patience};
  silence_.emplace(terms_.timeout, now);
  ping_at_ = now + terms_.ping_interval();
  asked_at_ = now;
  send(hello);
}

bool Core::on_message(const protocol::ToAgent& message, Time now) {
  if (has_ended_) return true;
  const bool needs_welcome = std::holds_alternative<NodeCommand>(message) ||
                             std::holds_alternative<protocol::JobNews>(message);
  if (welcome_ ? std::holds_alternative<protocol::Welcome>(message) : needs_welcome) return false;
  std::visit([&](const auto& one) { handle(one, now); }, message);
  return true;
}

void Core::handle(const protocol::Welcome& welcome, Time now) {
  welcome_ = welcome;
  terms_ = {from_seconds(welcome.heartbeat_timeout)};
  silence_.emplace(terms_.timeout, now);
  ping_at_ = heard_at_ = news_at_ = now;
  if (auto& handover = options_.hello.handover) journal_ = std::move(handover->journal);
  actions_.emplace_back(Join{welcome});
}

void Core::handle(const protocol::JobNews& news, Time now) {
  protocol::Welcome& welcome = welcome_.value();
  news_at_ = now;
  // The coordinator has turned out to be the replacement of another.
  if (std::exchange(welcome.job, news).instance != news.instance)
    actions_.emplace_back(Join{welcome});
}

void Core::handle(const protocol::JournalUpdate& update, Time /*now*/) {
  if (update.is_whole) journal_ = {};
  journal_.events += update.lines.events;
  journal_.throughput += update.lines.throughput;
}

void Core::handle(const protocol::Refusal& refusal, Time /*now*/) {
  fail_to_join(strf("the coordinator at {} refused this node: {}", options_.coordinator,
                    printable(refusal.reason)),
               /*is_final=*/true);
}

void Core::handle(const protocol::Pong& pong, Time now) {
  if (silence_) silence_->reset(now);
  if (!welcome_) return;
  heard_at_ = now;
  asked_at_ = Time(Duration(pong.sent_at));
  echo_ = pong.answered_at;
  lease_ends_at_ = std::max(lease_ends_at_, Time(Duration(pong.sent_at + pong.term)));
  first_attempt_ = pong.first_attempt;
  actions_.emplace_back(RunUntil{lease_ends_at_, first_attempt_, terms_});
  obey_commands(now);
}

void Core::handle(const NodeCommand& command, Time now) {
  waiting_commands_.push_back(command);
  obey_commands(now);
}

// After a freeze, a command may have waited in the socket while the job went on without us. So
// ranks start only under a lease, and only if their attempt has not been given up.
void Core::obey_commands(Time now) {
  for (; !waiting_commands_.empty(); waiting_commands_.pop_front()) {
    const auto* const start = std::get_if<StartRanks>(&waiting_commands_.front());
    if (start != nullptr && start->placement.attempt < first_attempt_) {
      send(NodeQuiet{start->placement.attempt});
      continue;
    }
    if (start != nullptr && now >= lease_ends_at_) return;
    if (start != nullptr) place_ = start->placement.node_rank;
    actions_.emplace_back(waiting_commands_.front());
  }
}

// An agent that ssh started leaves the talking to its launcher.
void Core::handle(const protocol::Notice& notice, Time /*now*/) {
  if (!options_.hello.came_through_ssh) say(printable(notice.text));
}

void Core::handle(const protocol::Farewell& farewell, Time /*now*/) {
  const Verdict& verdict = farewell.verdict;
  actions_.emplace_back(ReleaseOutput{});
  if (!options_.hello.came_through_ssh) {
    if (std::string report = describe(verdict); !report.empty()) say(std::move(report));
    if (verdict.status == Verdict::Status::kStopped && !interrupt_)
      say(strf("the job was stopped by {} on another node", signal_name(verdict.exit_code - 128)));
  }
  end(verdict);
}

void Core::on_closed(const std::string& reason, bool is_final, Time now) {
  if (has_ended_) return;
  if (welcome_) return lose_coordinator(reason, !is_final && now < asked_at_ + terms_.term(), now);
  fail_to_join(strf("cannot join the coordinator at {}: {}{}", options_.coordinator, reason,
                    options_.hello.came_through_ssh
                        ? "; open that port, or name a reachable address with --master-addr"
                        : ""),
               is_final);
}

// A job that waits with its state must outlast a stranger, or a mistake, at its coordinator's
// address.
void Core::fail_to_join(const std::string& why, bool is_final) {
  if (!options_.hello.handover && (is_final || !options_.tries_again))
    return give_up(why, is_final ? kExitBadInput : 1);
  has_ended_ = true;
  actions_.emplace_back(Orphaned{why, std::nullopt, is_final});
}

void Core::lose_coordinator(const std::string& reason, bool saw_it_end, Time now) {
  const protocol::Welcome& welcome = welcome_.value();
  const std::string why = strf("lost the coordinator at {} ({}); this node's ranks are killed",
                               options_.coordinator, reason);
  auto [instance, run_id, run, state] = welcome.job;
  if (state.takeover == JobState::Takeover::kNone || interrupt_) return give_up(why, 1);
  state.accounts.wall_seconds += to_seconds(heard_at_ - news_at_);
  const Succession succession{state, welcome.coordinator_host, reason, to_seconds(now - heard_at_),
                              saw_it_end};
  has_ended_ = true;
  actions_.emplace_back(
      Orphaned{why, protocol::Handover{instance, run_id, run, welcome.coordinator_id, succession,
                                       place_, std::move(journal_)}});
}

void Core::on_report(const NodeReport& report) {
  if (welcome_ && !has_ended_) send(report);
}

void Core::on_broken(const std::string& reason, int exit_code, Time now) {
  if (has_ended_) return;
  // The keeper ends by itself once the lease has long run out, and may be the first to notice.
  if (welcome_ && now >= heard_at_ + terms_.timeout) {
    return give_up(
        strf("lost the coordinator at {} (no answer for {}); this node's ranks are killed",
             options_.coordinator, format_seconds(to_seconds(now - heard_at_))),
        1);
  }
  if (welcome_) send(protocol::Broken{reason});
  give_up(exit_code == kExitBadInput ? reason : "this node is lost: " + reason, exit_code);
}

void Core::on_interrupt(int signal, Time now) {
  if (has_ended_) return;
  if (!welcome_ || (interrupt_ && interrupt_->is_escalated_by(signal, now)))
    return end({.status = Verdict::Status::kStopped, .exit_code = 128 + signal});
  if (interrupt_) return;
  interrupt_ = {signal, now};
  say(strf("stopping on {}", signal_name(signal)));
  send(protocol::Interrupted{signal});
}

void Core::on_tick(Time now) {
  if (now < deadline()) return;
  if (silence_.value().is_too_long(now)) {
    if (!welcome_) return on_closed("it does not answer", /*is_final=*/false, now);
    return lose_coordinator("no answer for " + format_seconds(to_seconds(terms_.timeout)),
                            /*saw_it_end=*/false, now);
  }
  if (now < ping_at_) return;
  ping_at_ = now + terms_.ping_interval();
  send(protocol::Ping{now.time_since_epoch().count(), echo_});
}

Time Core::deadline() const {
  return has_ended_ || !silence_ ? kNever : std::min(ping_at_, silence_->deadline());
}

void Core::give_up(const std::string& why, int exit_code) {
  if (has_ended_) return;
  say(why);
  end(failed_node(options_.hello.host, why, exit_code));
}

void Core::end(const Verdict& verdict) {
  has_ended_ = true;
  actions_.emplace_back(End{verdict});
}

}  // namespace dtrain::launch::member
