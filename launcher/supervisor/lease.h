#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "launcher/clock.h"
#include "launcher/supervisor/roster.h"

// The rules of time that keep two attempts from running at once. None of them does I/O.
//
// A node runs ranks only under a lease, which it counts from when it *sent* a ping that was
// answered. That is shorter than the silence after which the coordinator gives the node up. However
// late messages are, a cut-off node's ranks therefore stand still before others start elsewhere.
namespace dtrain::launch {

/// All of these follow from the heartbeat timeout.
struct LeaseTerms {
  Duration timeout{};

  Duration ping_interval() const { return timeout / 10; }
  Duration term() const { return timeout * 4 / 5; }
  /// For how long after hearing from its coordinator a node lets no other begin an attempt.
  Duration loyalty() const { return 2 * timeout; }
};

/// Tells when a peer has been silent for too long. Only time in which this process ran counts: if
/// it was suspended, the peer most likely was too.
class Silence {
 public:
  Silence(Duration limit, Time now) : limit_(limit), since_(now), looked_at_(now) {}

  void reset(Time now) { since_ = looked_at_ = now; }

  /// Call this at `deadline()`.
  bool is_too_long(Time now) {
    if (now - deadline() > limit_ / 4) since_ = now;
    looked_at_ = now;
    return now >= since_ + limit_;
  }

  Time deadline() const { return std::min(looked_at_ + (limit_ / 8), since_ + limit_); }

 private:
  Duration limit_;
  Time since_;
  Time looked_at_;
};

/// A coordinator's right to grant leases. One that may be replaced has it only for as long as no
/// successor can have begun.
class Authority {
 public:
  enum class Basis {
    kSoleCoordinator,
    kLoyalty,   ///< Of every node, since any one of them may go over to a replacement.
    kElection,  ///< Its lease in etcd.
  };

  Authority(LeaseTerms terms, Basis basis) : terms_(terms), basis_(basis) {}

  /// The node has received what the coordinator sent at that time.
  void on_echo(NodeId node, Time sent_at) {
    if (echoes_.contains(node)) times_.extract(echoes_.at(node));
    times_.insert(echoes_[node] = sent_at);
  }

  void on_started(NodeId node) { running_.insert(node); }

  /// A node that was running ranks goes on counting until their attempt is over.
  void on_gone(NodeId node) {
    const auto echo = echoes_.extract(node);
    if (!echo) return;
    times_.extract(echo.mapped());
    if (running_.contains(node)) oldest_of_the_lost_ = std::min(oldest_of_the_lost_, echo.mapped());
  }

  /// No rank of an earlier attempt may run from now on.
  void allow_from(int attempt) {
    if (std::exchange(first_attempt_, attempt) == attempt) return;
    running_.clear();
    oldest_of_the_lost_ = kNever;
  }
  int first_attempt() const { return first_attempt_; }

  void on_elected_until(Time end) { elected_until_ = end; }

  /// For how long from `now` ranks may run.
  Duration grant(Time now) const {
    const Time oldest = std::min(oldest_of_the_lost_, times_.empty() ? kNever : *times_.begin());
    Time end = now + terms_.term();
    if (basis_ == Basis::kElection) end = std::min(end, elected_until_);
    if (basis_ == Basis::kLoyalty && oldest != kNever)
      end = std::min(end, oldest + terms_.loyalty() - terms_.ping_interval());
    return std::max(end, now) - now;
  }

 private:
  LeaseTerms terms_;
  Basis basis_;
  std::map<NodeId, Time> echoes_;
  std::multiset<Time> times_;  // of `echoes_`
  std::set<NodeId> running_;
  Time oldest_of_the_lost_ = kNever;
  Time elected_until_;
  int first_attempt_ = 0;
};

}  // namespace dtrain::launch
