#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "launcher/clock.h"

namespace dtrain::launch::role {

/// What the coordinator leaves in etcd for the other nodes.
struct Notice {
  std::string leader;    ///< Its value in the election.
  std::string instance;  ///< Of the job.
  std::vector<std::string> addresses;
  std::uint16_t port = 0;
  std::optional<int> exit_code;  ///< Set once the job has ended.
};

/// The job's keys in etcd. The calls block, and throw http::Error.
class Etcd {
 public:
  struct Lease {
    std::string id;
    Duration time_to_live{};
  };
  struct Leader {
    std::string key;
    std::string value;
  };

  virtual ~Etcd() = default;

  virtual Time now() const = 0;
  virtual Lease grant(Duration time_to_live) = 0;
  /// Returns false if the lease has expired.
  virtual bool keep_alive(const Lease& lease) = 0;
  virtual void revoke(const Lease& lease) = 0;

  /// Stands in the election until `withdraw`. `leader` tells the result.
  virtual void campaign(const Lease& lease, const std::string& value) = 0;
  virtual void withdraw() = 0;
  virtual std::optional<Leader> leader() = 0;

  /// An empty one if there is none.
  virtual Notice read_notice() = 0;
  /// Does nothing unless the key `guard` exists.
  virtual void post_notice(const std::string& guard, const Notice& notice, const Lease& lease) = 0;
};

// What an election has to tell, beside a leader's Notice.
struct Elected {};
struct Deposed {
  std::string reason;
};
/// The job that was sought is over.
struct JobEnded {
  int exit_code = 0;
};
struct EtcdProblem {
  std::string text;
  bool is_tls = false;
};
using ElectionNews = std::variant<Notice, Elected, Deposed, JobEnded, EtcdProblem>;

/// A node's part in choosing the coordinator.
///
/// Only a node that has no coordinator stands for election. So if the whole job was suspended for
/// longer than the lease, the same node wins again, finds its own notice, and goes on.
class Election {
 public:
  struct Turn {
    std::optional<ElectionNews> news;
    Time next = kNever;
    bool watches = false;  ///< A change of the job's keys is to bring the next turn forward.
  };

  /// `etcd` must outlive it. `name` is unique to this node.
  Election(Etcd& etcd, std::string name, Duration time_to_live, Duration last_call);

  /// For one of etcd's answers.
  static Duration patience_for(Duration time_to_live);

  // Each of these three is to be followed by a turn.

  /// Finds the coordinator, or becomes it. `instance` is empty on a node that is new to the job.
  void seek(const std::string& instance);
  /// This node has joined a coordinator.
  void settle();
  /// For the coordinator. Its `leader` is filled in.
  void announce(Notice notice);

  Turn take_turn();
  /// Posts the last notice.
  void leave();

  /// No other node can have been elected before this time. Any thread may read it.
  const std::atomic<Time>& elected_until() const { return elected_until_; }

 private:
  enum class Aim { kNone, kSeek, kLead };
  using News = std::optional<ElectionNews>;

  News lead();
  News look_for_leader();
  News take_office(const std::string& key);
  Deposed step_down(const std::string& reason);
  void withdraw();
  void post_notice();

  Etcd& etcd_;
  std::string name_;
  Duration time_to_live_;
  Duration last_call_;
  Aim aim_ = Aim::kNone;
  Notice notice_;
  bool is_notice_posted_ = true;
  std::optional<Etcd::Lease> lease_;
  std::optional<Etcd::Lease> notice_lease_;
  std::string candidate_;
  int campaigns_ = 0;
  std::string leaders_key_;  // while it holds the office
  Time leaderless_since_ = kNever;
  Time campaigns_since_;
  Duration out_of_touch_{};
  std::atomic<Time> elected_until_;
};

}  // namespace dtrain::launch::role
