#pragma once

#include "launcher/supervisor/actions.h"
#include "launcher/supervisor/adoption.h"
#include "launcher/supervisor/strikes.h"

namespace dtrain::launch {

struct MembershipOptions {
  int min_nodes = 1;
  int max_nodes = 1;
  /// Hosts that the launcher starts itself. The first attempt waits for all of them.
  std::vector<std::string> expected;
  /// Whether a lost node is worth waiting for, as it is unless it is the job's only one.
  bool nodes_can_return = false;
  Duration join_timeout = std::chrono::minutes(10);
  /// How long to wait for more nodes after one has joined, if there is room for more.
  Duration last_call = std::chrono::seconds(3);
  Authority::Basis authority = Authority::Basis::kSoleCoordinator;
};

/// Which nodes the job has, and when they are enough for an attempt. It does no I/O.
class Membership {
 public:
  /// Appends to `actions`, in every later call.
  Membership(MembershipOptions options, Actions& actions, Time now);

  /// Returns why not, if the node cannot join.
  std::optional<std::string> add(const Node& node, Time now);
  std::optional<Node> remove(NodeId node, Time now);
  /// Returns whether this node knows of a later state of the job than those before it.
  bool on_return(const Succession& succession, LeaseTerms terms, Time now);
  const Roster& roster() const { return roster_; }

  void begin_attempt(const std::vector<Node>& nodes);
  void begin_gathering(Time now, Duration backoff = {});
  bool has_started_an_attempt() const { return has_started_; }
  bool has_adopted() const { return adoption_.has_value(); }
  /// Under this coordinator, or an earlier one.
  bool has_begun() const { return has_started_ || (adoption_ && adoption_->has_begun()); }

  bool has_enough() const;
  bool may_start(Time now) const { return has_enough() && now >= start_time(); }
  /// While it may not start. Returns why the job fails, if it is to wait no longer.
  std::optional<std::string> keep_waiting(Time now);
  Time deadline() const;

  /// Returns the name of a host that is now left out, for being the root cause too often.
  std::optional<std::string> judge_host(const Failure& failure, bool is_last_try);
  const std::vector<Node>& last_line_up() const { return line_up_; }

 private:
  int nodes_needed() const;
  Time gathering_ends_at() const;
  Time start_time() const;

  MembershipOptions options_;
  Actions& actions_;
  Roster roster_;
  Strikes strikes_;
  std::optional<Adoption> adoption_;
  std::vector<Node> line_up_;
  Time gathers_since_;
  Time not_before_;
  Time last_join_;
  Time tell_at_;
  bool has_started_ = false;
};

}  // namespace dtrain::launch
