#include "launcher/role/role.h"

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::launch::role {

using namespace std::chrono_literals;

void Core::begin_to_follow(Dial dial, Time now) {
  if (options_.has_election) return seek(now);
  phase_ = Phase::kDialling;
  actions_.emplace_back(std::move(dial));
}

void Core::enter(Phase phase) {
  if (is_waiting() && options_.has_election) actions_.emplace_back(Settle{});
  phase_ = phase;
  retry_at_ = give_up_at_ = kNever;
}

void Core::seek(Time now) {
  phase_ = Phase::kSeeking;
  problem_ = "none has come";
  leader_ = {};
  give_up_at_ = now + options_.join_timeout;
  if (!options_.has_election) return dial(now);
  actions_.emplace_back(Seek{handover_ ? handover_->instance : ""});
}

void Core::dial(Time now) {
  phase_ = Phase::kDialling;
  retry_at_ = kNever;
  actions_.emplace_back(Dial{leader_.addresses, leader_.port,
                             options_.has_election ? 0s : options_.join_timeout, handover(now)});
}

/// With its times brought up to now.
std::optional<protocol::Handover> Core::handover(Time now) const {
  std::optional<protocol::Handover> handover = handover_;
  if (handover) handover->succession.seconds_since_heard += to_seconds(now - lost_at_);
  return handover;
}

void Core::on_joined() {
  if (phase_ == Phase::kDialling) enter(Phase::kFollowing);
}

void Core::on_orphaned(const member::Orphaned& orphaned, Time now) {
  if (phase_ != Phase::kDialling && phase_ != Phase::kFollowing) return;
  if (orphaned.handover) return lose_coordinator(orphaned.why, orphaned.handover, now);
  if (std::exchange(problem_, orphaned.why) != orphaned.why && orphaned.was_refused)
    say(orphaned.why);
  phase_ = Phase::kSeeking;
  retry_at_ = now + (orphaned.was_refused ? 2s : 100ms);
}

// The next coordinator may start an attempt at once, so it is sought only when no rank is left.
void Core::lose_coordinator(const std::string& why, std::optional<protocol::Handover> handover,
                            Time now) {
  say(strf("{}; waiting up to {} for {}", why, format_seconds(to_seconds(options_.join_timeout)),
           options_.has_election ? "the next to be elected" : "a coordinator at that address"));
  handover_ = std::move(handover);
  lost_at_ = now;
  enter(Phase::kClearing);
  actions_.emplace_back(Clear{});
}

void Core::on_cleared(Time now) {
  if (phase_ != Phase::kClearing) return;
  if (!std::exchange(is_elected_, false)) return seek(now);
  phase_ = Phase::kLeading;
  actions_.emplace_back(Lead{handover(now)});
}

void Core::on_deposed(const std::string& reason, std::optional<protocol::Handover> handover,
                      bool has_begun, Time now) {
  const std::string why =
      strf("this node is the coordinator no longer ({}); its ranks are killed", reason);
  handover || !has_begun ? lose_coordinator(why, std::move(handover), now) : fail(why, 1);
}

void Core::on_election(const ElectionNews& news, Time now) {
  if (phase_ != Phase::kEnded) std::visit([&](const auto& one) { handle(one, now); }, news);
}

// Dialling a leader that is gone can take seconds, so word of the next one cuts that short.
void Core::handle(const Notice& notice, Time now) {
  if (is_waiting() && std::exchange(leader_, notice).leader != notice.leader) dial(now);
}

// A coordinator that took this node in a moment ago has lost its lease since.
void Core::handle(const Elected& /*elected*/, Time /*now*/) {
  is_elected_ = true;
  if (phase_ == Phase::kClearing) return;
  enter(Phase::kClearing);
  actions_.emplace_back(Clear{});
}

void Core::handle(const Deposed& /*deposed*/, Time /*now*/) { is_elected_ = false; }

void Core::handle(const JobEnded& ended, Time /*now*/) {
  if (!is_waiting()) return;
  say("the job has ended without this node");
  end({.status = ended.exit_code == 0 ? Verdict::Status::kSucceeded : Verdict::Status::kFailed,
       .exit_code = ended.exit_code});
}

void Core::handle(const EtcdProblem& problem, Time now) {
  if (!is_waiting()) return;
  if (problem.is_tls && !handover_) {
    return fail(
        problem.text + "; check protocol, ca_cert, ssl_cert and ssl_cert_key in --rdzv-conf",
        kExitBadInput);
  }
  problem_ = problem.text;
  if (now < tell_at_) return;
  tell_at_ = now + 30s;
  say("waiting for " + problem_);
}

void Core::on_tick(Time now) {
  if (now >= give_up_at_) {
    fail(strf("found no coordinator within {}: {}",
              format_seconds(to_seconds(options_.join_timeout)), problem_),
         1);
  } else if (now >= retry_at_) {
    dial(now);
  }
}

void Core::fail(const std::string& why, int exit_code) {
  if (phase_ == Phase::kEnded) return;
  say(why);
  end(member::failed_node(options_.host, why, exit_code));
}

void Core::end(const Verdict& verdict) {
  if (phase_ == Phase::kEnded) return;
  enter(Phase::kEnded);
  actions_.emplace_back(member::End{verdict});
}

}  // namespace dtrain::launch::role
