#pragma once

#include "launcher/network/protocol.h"
#include "launcher/supervisor/supervisor.h"

namespace dtrain::launch::role {

/// A coordinator's decisions on whose job it leads: a new one, or one whose nodes have lost their
/// coordinator. It admits the nodes, and has the job's supervisor. It does no I/O and reads no
/// clock.
class Office {
 public:
  class Driver {
   public:
    virtual ~Driver() = default;

    /// Claims the run directory, which is that of the job in `handover` if there is one.
    virtual SupervisorOptions open(const protocol::Handover* handover) = 0;
    virtual RunReference run() const = 0;
    /// Makes the run directory that job's.
    virtual void adopt(const protocol::Handover& handover) = 0;
    /// The job's instance is known, or has turned out to be that of an earlier coordinator.
    virtual void announce(const std::string& instance) = 0;

    virtual void admit(NodeId node, const protocol::Hello& hello) = 0;
    virtual void refuse(NodeId node, const std::string& reason) = 0;
    virtual void say(const std::string& text) = 0;
  };

  struct Options {
    std::string id;  ///< Random, as is the instance of a new job.
    std::string instance;
    std::string run_id;
    std::string host;
    protocol::Identity identity;
    bool may_be_taken_over = false;
    std::optional<Node> own_node;
    /// Set if this node was a member until now.
    std::optional<protocol::Handover> handover;
  };

  /// `driver` must outlive it.
  Office(Options options, Driver& driver) : options_(std::move(options)), driver_(driver) {}

  void open(Time now);
  /// In place of `open`, while the directory has the run with that id, which has not ended. Unless
  /// one of its nodes comes in time, the directory is opened as if it were any other job's.
  void await_orphans(std::string run, Time until);

  /// `node` is where the hello asks to stand.
  void on_hello(const Node& node, const protocol::Hello& hello, Time now);
  void on_lost(NodeId node, const std::string& reason, Time now);
  /// Call this when the supervisor's actions have been carried out. Returns whether there are more.
  bool advance(Time now);
  void on_tick(Time now);
  Time deadline() const { return supervisor_ ? supervisor_->deadline() : opens_at_; }

  /// Null until the directory is open.
  Supervisor* supervisor() { return supervisor_.get(); }
  bool has_adopted() const { return phase_ == Phase::kAdopted; }
  const std::string& id() const { return options_.id; }
  protocol::JobNews news(Time now) const;
  /// What this node brings to the next coordinator, once it has lost its office for that reason.
  /// Nothing if the job is as good as over, or has not begun.
  std::optional<protocol::Handover> hand_over(const std::string& reason, Time now) const;

 private:
  enum class Phase {
    kAwaitingOrphans,
    kOwnJob,
    kAdopted,
    kGivingWay,  ///< To a job that is further on, and whose node has come late.
  };

  void open(const protocol::Handover* handover, Time now);
  void consider(Node node, const protocol::Hello& hello, Time now);
  void consider_held_back(Time now);
  bool is_of_another_job(const protocol::Hello& hello) const;
  std::optional<std::string> check_handover(const protocol::Hello& hello, Time now) const;
  void adopt(const protocol::Handover& handover);

  Options options_;
  Driver& driver_;
  Phase phase_ = Phase::kAwaitingOrphans;
  std::string orphaned_run_;
  Time opens_at_ = kNever;
  SupervisorOptions supervision_;
  std::unique_ptr<Supervisor> supervisor_;
  std::map<NodeId, Node> members_;
  std::map<NodeId, std::pair<Node, protocol::Hello>> held_back_;
  std::set<std::string> given_up_;  // instances
};

}  // namespace dtrain::launch::role
