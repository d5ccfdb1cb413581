#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "launcher/etcd/client.h"

namespace dtrain::launch::etcd {

/// What the coordinator leaves in etcd for the other nodes.
struct Notice {
  std::string leader;    ///< Its value in the election.
  std::string instance;  ///< Of the job.
  std::vector<std::string> addresses;
  std::uint16_t port = 0;
  std::optional<int> exit_code;  ///< Set once the job has ended.
};

/// A node's part in choosing the coordinator, on a thread of its own.
///
/// Only a node that has no coordinator stands for election. So if the whole job was suspended for
/// longer than the lease, the same node wins again, finds its own notice, and goes on.
class Election {
 public:
  /// They are called on the election's thread.
  struct Callbacks {
    /// Again and again, until `settle`.
    std::function<void(Notice)> on_leader;
    /// With the address of etcd that was used.
    std::function<void(std::string host)> on_elected;
    std::function<void(std::string reason)> on_deposed;
    /// The job that was sought is over.
    std::function<void(int exit_code)> on_ended;
    std::function<void(std::string problem, bool is_tls)> on_problem;
  };

  /// Throws InputError.
  Election(const Rendezvous& rendezvous, Callbacks callbacks);
  /// Posts the last notice.
  ~Election();

  /// Finds the coordinator, or becomes it. `instance` is empty on a node that is new to the job.
  void seek(const std::string& instance);
  /// This node has joined a coordinator.
  void settle();
  /// For the coordinator. Its `leader` is filled in.
  void announce(const Notice& notice);

  /// No other node can have been elected before this time.
  const std::atomic<Time>& elected_until() const { return elected_until_; }

 private:
  enum class Aim { kNone, kSeek, kLead };

  void run(const std::stop_token& stop);
  void take_turn();
  void lead();
  void look_for_leader();
  void take_office(const Entry& entry);
  void step_down(const std::string& reason);
  void withdraw();
  void post_notice();

  // Only the thread uses these.
  Callbacks callbacks_;
  Duration time_to_live_;
  Duration last_call_;
  std::string election_;
  std::string notice_key_;
  Client client_;
  std::optional<Lease> lease_;
  std::optional<Lease> notice_lease_;
  std::string candidate_;
  std::string leaders_key_;  // while it holds the office
  Time leaderless_since_ = kNever;
  Time campaigns_since_;
  Duration out_of_touch_{};

  std::mutex mutex_;
  std::condition_variable_any changed_;
  bool has_changed_ = false;
  Aim aim_ = Aim::kNone;
  Notice notice_;
  bool is_notice_posted_ = true;

  std::atomic<Time> elected_until_;
  std::jthread thread_;
};

}  // namespace dtrain::launch::etcd
