#include "launcher/role/election.h"

#include "dtrain/text.h"
#include "launcher/http/client.h"
#include "launcher/supervisor/lease.h"

namespace dtrain::launch::role {
namespace {

using namespace std::chrono_literals;

// A node that was cut off learns from the notice that its job has ended, if it is back by then.
constexpr Duration kLifeOfNotice = 1h;

}  // namespace

Election::Election(Etcd& etcd, std::string name, Duration time_to_live, Duration last_call)
    : etcd_(etcd),
      name_(std::move(name)),
      time_to_live_(time_to_live),
      last_call_(std::max<Duration>(last_call, 1s)) {}

Duration Election::patience_for(Duration time_to_live) {
  return std::max<Duration>(time_to_live / 4, 1s);
}

void Election::seek(const std::string& instance) {
  if (aim_ == Aim::kLead) return;  // it has just won, and its node has yet to hear of that
  aim_ = Aim::kSeek;
  notice_ = {.instance = instance};
}

void Election::settle() {
  if (aim_ == Aim::kSeek) aim_ = Aim::kNone;
}

void Election::announce(Notice notice) {
  if (aim_ != Aim::kLead) return;
  notice.leader = notice_.leader;
  notice_ = std::move(notice);
  is_notice_posted_ = false;
}

Election::Turn Election::take_turn() {
  const Time began = etcd_.now();
  const Duration patience = patience_for(time_to_live_);
  const Duration interval = LeaseTerms{time_to_live_}.ping_interval();
  News news;
  try {
    if (aim_ == Aim::kNone) {
      withdraw();
      return {};
    }
    news = leaders_key_.empty() ? look_for_leader() : lead();
  } catch (const http::Error& error) {
    if (aim_ != Aim::kLead) return {EtcdProblem{error.what(), error.is_tls()}, etcd_.now() + 500ms};
    // Time in which this process was suspended does not count.
    out_of_touch_ += std::min(etcd_.now() - began, patience) + interval;
    if (out_of_touch_ > 2 * time_to_live_)
      news = step_down(strf("it cannot reach {}", error.what()));
    return {news, etcd_.now() + interval};
  }
  if (!leaders_key_.empty()) return {news, etcd_.now() + interval};
  // Only a broken watch needs the last of these.
  const Duration pause = lease_                        ? interval
                         : leaderless_since_ != kNever ? last_call_
                                                       : time_to_live_;
  return {news, etcd_.now() + pause, /*watches=*/true};
}

void Election::leave() try {
  if (!leaders_key_.empty()) post_notice();
  // Without a verdict, the other nodes' leases must run out first.
  if (leaders_key_.empty() || notice_.exit_code) withdraw();
} catch (const http::Error&) {  // NOLINT(bugprone-empty-catch): the lease runs out by itself
}

Election::News Election::lead() {
  const Time asked_at = etcd_.now();
  const Etcd::Lease lease = lease_.value();
  if (!etcd_.keep_alive(lease)) {
    leaders_key_.clear();
    lease_.reset();
    return look_for_leader();
  }
  elected_until_ = asked_at + LeaseTerms{lease.time_to_live}.term();
  out_of_touch_ = {};
  post_notice();
  return std::nullopt;
}

Election::News Election::look_for_leader() {
  if (lease_ && !etcd_.keep_alive(*lease_)) withdraw();
  const std::optional<Etcd::Leader> leader = etcd_.leader();
  const Notice found = etcd_.read_notice();
  const bool was_leader = aim_ == Aim::kLead;
  const bool has_won = leader && lease_ && leader->value == candidate_;
  if (was_leader && (found.leader != notice_.leader || (leader && !has_won)))
    return step_down("another node has been elected");
  if (found.exit_code && !notice_.instance.empty() && found.instance == notice_.instance &&
      !was_leader)
    return JobEnded{*found.exit_code};
  if (has_won) return take_office(leader->key);
  if (leader) {
    leaderless_since_ = kNever;
    withdraw();
    const bool is_open = found.leader == leader->value && found.port != 0 && !found.exit_code;
    return is_open ? News(found) : std::nullopt;
  }
  // Nodes that have the job's state go first.
  leaderless_since_ = std::min(leaderless_since_, etcd_.now());
  const bool is_others_job =
      !found.leader.empty() && !found.exit_code && notice_.instance.empty() && !was_leader;
  if (is_others_job && etcd_.now() < leaderless_since_ + last_call_) return std::nullopt;
  // A campaign that has led to nothing for so long has lost its connection.
  if (lease_ && etcd_.now() < campaigns_since_ + patience_for(time_to_live_)) return std::nullopt;
  withdraw();
  lease_ = etcd_.grant(time_to_live_);
  candidate_ = was_leader ? notice_.leader : strf("{}-{}", name_, ++campaigns_);
  campaigns_since_ = etcd_.now();
  etcd_.campaign(*lease_, candidate_);
  return look_for_leader();
}

// The notice is changed before anything else happens, so that a leader whose lease ran out can tell
// whether there has been another.
Election::News Election::take_office(const std::string& key) {
  const bool is_new = aim_ != Aim::kLead;
  if (is_new) {
    notice_ = {candidate_, notice_.instance};
    is_notice_posted_ = false;
  }
  leaders_key_ = key;
  leaderless_since_ = kNever;
  try {
    News news = lead();
    if (news || !is_new || leaders_key_.empty()) return news;
  } catch (const http::Error&) {
    leaders_key_.clear();
    throw;
  }
  aim_ = Aim::kLead;
  return Elected{};
}

Deposed Election::step_down(const std::string& reason) {
  // Its lease is left to run out, since the other nodes' leases rest on it.
  etcd_.withdraw();
  if (!std::exchange(leaders_key_, "").empty()) lease_.reset();
  out_of_touch_ = {};
  aim_ = Aim::kNone;
  return {reason};
}

void Election::withdraw() {
  etcd_.withdraw();
  if (const auto lease = std::exchange(lease_, std::nullopt)) etcd_.revoke(*lease);
}

void Election::post_notice() {
  const bool is_there = notice_lease_ && etcd_.keep_alive(*notice_lease_);
  if (is_there && is_notice_posted_) return;
  if (!is_there) notice_lease_ = etcd_.grant(kLifeOfNotice);
  is_notice_posted_ = false;
  etcd_.post_notice(leaders_key_, notice_, notice_lease_.value());
  is_notice_posted_ = true;
}

}  // namespace dtrain::launch::role
