#include "launcher/etcd/election.h"

#include <nlohmann/json.hpp>

#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "launcher/supervisor/lease.h"

namespace dtrain::launch::etcd {
namespace {

using namespace std::chrono_literals;

constexpr Duration kBetweenLooks = 100ms;
// A node that was cut off learns from the notice that its job has ended, if it is back by then.
constexpr Duration kLifeOfNotice = 1h;

Duration patience_for(Duration time_to_live) { return std::max<Duration>(time_to_live / 4, 1s); }

std::string folder_of(const Rendezvous& rendezvous) {
  const std::string& prefix = rendezvous.etcd_tuning.prefix;
  return strf("{}/{}/", prefix.empty() ? "/dtrain" : prefix,
              rendezvous.job_id.empty() ? "none" : replace_all(rendezvous.job_id, "/", "%2F"));
}

std::string to_value(const Notice& notice) {
  return to_text({{"leader", notice.leader},
                  {"instance", notice.instance},
                  {"addresses", notice.addresses},
                  {"port", notice.port},
                  {"exit_code", notice.exit_code ? Json(*notice.exit_code) : Json()}});
}

Notice to_notice(const std::optional<std::string>& value) try {
  const Json fields = parse_shallow(value.value_or(""));
  Notice notice{fields.at("leader"), fields.at("instance"), fields.at("addresses"),
                fields.at("port")};
  if (!fields.at("exit_code").is_null()) notice.exit_code = fields["exit_code"];
  return notice;
} catch (const Json::exception&) {
  return {};
}

}  // namespace

Election::Election(const Rendezvous& rendezvous, Callbacks callbacks)
    : callbacks_(std::move(callbacks)),
      time_to_live_(from_seconds(
          std::max(rendezvous.etcd_tuning.ttl.value_or(rendezvous.heartbeat_timeout), 1.0))),
      last_call_(std::max<Duration>(from_seconds(rendezvous.last_call), 1s)),
      election_(folder_of(rendezvous) + "coordinator"),
      notice_key_(folder_of(rendezvous) + "notice"),
      client_(rendezvous, patience_for(time_to_live_)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

Election::~Election() = default;

void Election::seek(const std::string& instance) {
  const std::scoped_lock lock(mutex_);
  if (aim_ == Aim::kLead) return;  // it has just won, and its driver has yet to hear of that
  aim_ = Aim::kSeek;
  notice_ = {.instance = instance};
  has_changed_ = true;
  changed_.notify_one();
}

void Election::settle() {
  const std::scoped_lock lock(mutex_);
  if (aim_ == Aim::kSeek) aim_ = Aim::kNone;
}

void Election::announce(const Notice& notice) {
  const std::scoped_lock lock(mutex_);
  const std::string leader = notice_.leader;
  (notice_ = notice).leader = leader;
  is_notice_posted_ = false;
  has_changed_ = true;
  changed_.notify_one();
}

void Election::run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    take_turn();
    const Duration pause =
        leaders_key_.empty() ? kBetweenLooks : LeaseTerms{time_to_live_}.ping_interval();
    std::unique_lock lock(mutex_);
    const auto has_changed = [this] { return std::exchange(has_changed_, false); };
    aim_ == Aim::kNone && !lease_ ? changed_.wait(lock, stop, has_changed)
                                  : changed_.wait_for(lock, stop, pause, has_changed);
  }
  try {
    if (!leaders_key_.empty()) post_notice();
    // Without a verdict, the other nodes' leases must run out first.
    const std::scoped_lock lock(mutex_);
    if (leaders_key_.empty() || notice_.exit_code) withdraw();
  } catch (const http::Error&) {  // NOLINT(bugprone-empty-catch): the lease runs out by itself
  }
}

void Election::take_turn() {
  std::unique_lock lock(mutex_);
  const Aim aim = aim_;
  lock.unlock();
  const Time began = Clock::now();
  try {
    if (aim == Aim::kNone) return withdraw();
    leaders_key_.empty() ? look_for_leader() : lead();
  } catch (const http::Error& error) {
    if (aim != Aim::kLead) return callbacks_.on_problem(error.what(), error.is_tls());
    // Time in which this process was suspended does not count.
    out_of_touch_ +=
        std::min(Clock::now() - began, patience_for(time_to_live_)) + (time_to_live_ / 10);
    if (out_of_touch_ > 2 * time_to_live_) step_down(strf("it cannot reach {}", error.what()));
  }
}

void Election::lead() {
  const Time asked_at = Clock::now();
  const Lease lease = lease_.value();
  if (!client_.keep_alive(lease)) {
    leaders_key_.clear();
    lease_.reset();
    return look_for_leader();
  }
  elected_until_ = asked_at + LeaseTerms{lease.time_to_live}.term();
  out_of_touch_ = {};
  post_notice();
}

void Election::look_for_leader() {
  if (lease_ && !client_.keep_alive(*lease_)) withdraw();
  const std::optional<Entry> leader = client_.leader(election_);
  const Notice found = to_notice(client_.get(notice_key_));
  std::unique_lock lock(mutex_);
  const Notice own = notice_;
  const bool was_leader = aim_ == Aim::kLead;
  lock.unlock();

  const bool has_won = leader && lease_ && leader->value == candidate_;
  if (was_leader && (found.leader != own.leader || (leader && !has_won)))
    return step_down("another node has been elected");
  if (found.exit_code && !own.instance.empty() && found.instance == own.instance && !was_leader)
    return callbacks_.on_ended(*found.exit_code);
  if (has_won) return take_office(*leader);
  if (leader) {
    leaderless_since_ = kNever;
    withdraw();
    if (found.leader == leader->value && found.port != 0 && !found.exit_code)
      callbacks_.on_leader(found);
    return;
  }
  // Nodes that have the job's state go first.
  leaderless_since_ = std::min(leaderless_since_, Clock::now());
  const bool is_others_job =
      !found.leader.empty() && !found.exit_code && own.instance.empty() && !was_leader;
  if (is_others_job && Clock::now() < leaderless_since_ + last_call_) return;
  // A campaign that has led to nothing for so long has lost its connection.
  if (lease_ && Clock::now() < campaigns_since_ + patience_for(time_to_live_)) return;
  withdraw();
  const Lease& lease = lease_.emplace(client_.grant(time_to_live_));
  candidate_ = was_leader ? own.leader : random_id();
  campaigns_since_ = Clock::now();
  client_.campaign(election_, lease, candidate_);
  look_for_leader();
}

// The notice is changed before anything else happens, so that a leader whose lease ran out can tell
// whether there has been another.
void Election::take_office(const Entry& entry) {
  std::unique_lock lock(mutex_);
  const bool is_new = aim_ != Aim::kLead;
  if (aim_ == Aim::kNone) return;
  if (is_new) {
    notice_ = {candidate_, notice_.instance};
    is_notice_posted_ = false;
  }
  lock.unlock();
  leaders_key_ = entry.key;
  leaderless_since_ = kNever;
  try {
    lead();
  } catch (const http::Error&) {
    leaders_key_.clear();
    throw;
  }
  if (!is_new || leaders_key_.empty()) return;
  lock.lock();
  aim_ = Aim::kLead;
  callbacks_.on_elected(client_.endpoint().host);
}

void Election::step_down(const std::string& reason) {
  // Its lease is left to run out, since the other nodes' leases rest on it.
  client_.withdraw();
  if (!std::exchange(leaders_key_, "").empty()) lease_.reset();
  out_of_touch_ = {};
  const std::scoped_lock lock(mutex_);
  aim_ = Aim::kNone;
  callbacks_.on_deposed(reason);
}

void Election::withdraw() {
  client_.withdraw();
  if (const std::optional<Lease> lease = std::exchange(lease_, std::nullopt))
    client_.revoke(*lease);
}

void Election::post_notice() {
  const bool is_there = notice_lease_ && client_.keep_alive(*notice_lease_);
  std::unique_lock lock(mutex_);
  if (is_there && is_notice_posted_) return;
  const std::string value = to_value(notice_);
  lock.unlock();
  client_.put_if(leaders_key_, {notice_key_, value},
                 is_there ? *notice_lease_ : notice_lease_.emplace(client_.grant(kLifeOfNotice)));
  lock.lock();
  is_notice_posted_ = value == to_value(notice_);
}

}  // namespace dtrain::launch::etcd
