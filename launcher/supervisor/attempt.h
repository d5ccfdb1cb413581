#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/clock.h"
#include "launcher/supervisor/actions.h"
#include "launcher/supervisor/blame.h"

namespace dtrain::launch {

struct Node {
  NodeId id = 0;
  std::string host;
  int ranks = 1;
};

struct Timeouts {
  /// Between asking processes to end and killing them.
  Duration grace = std::chrono::seconds(30);
  /// For processes to vanish after SIGKILL. One that is stuck in a driver never does.
  Duration kill = std::chrono::seconds(10);
};

/// One run of all ranks, from their start until none of their processes is left. It does no I/O.
class Attempt {
 public:
  /// Appends to `actions`, now and in every later call.
  Attempt(int number, std::vector<Node> nodes, const Timeouts& timeouts, Actions& actions);

  void on_report(NodeId node, const NodeReport& report, Time now);
  void on_node_lost(NodeId node, const std::string& reason, Time now);
  void on_tick(Time now);

  /// Begins an orderly stop, unless one is under way.
  void stop(int signal, Time now);
  void kill(Time now);

  Time deadline() const { return deadline_; }
  int number() const { return number_; }
  int world_size() const { return static_cast<int>(ranks_.size()); }
  bool is_over() const { return phase_ == Phase::kOver; }

  /// Whether every rank ended well without having been asked to.
  bool has_succeeded() const { return succeeded_; }

  /// Set if something went wrong before `stop` was called.
  std::optional<Failure> failure() const;

 private:
  enum class Phase { kRunning, kStopping, kKilling, kOver };

  void handle(NodeId node, const RankStarted& started, Time now);
  void handle(NodeId node, const RankEnded& ended, Time now);
  void handle(NodeId node, const NodeQuiet& quiet, Time now);
  void fail(Time now);
  void enter(Phase phase, Time deadline);
  void tell_nodes(const NodeCommand& command);
  RankHistory& history(int rank) { return ranks_.at(static_cast<std::size_t>(rank)); }
  std::vector<int> living_ranks() const;

  int number_;
  std::vector<Node> nodes_;
  Timeouts timeouts_;
  Actions& actions_;
  std::vector<RankHistory> ranks_;
  std::set<NodeId> busy_nodes_;
  Phase phase_ = Phase::kRunning;
  Time deadline_ = kNever;
  int ended_ = 0;
  bool succeeded_ = false;
  bool failed_ = false;
  std::optional<Failure> lost_node_;
};

}  // namespace dtrain::launch
