#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/clock.h"
#include "launcher/supervisor/actions.h"
#include "launcher/supervisor/watchdog.h"

namespace dtrain::launch {

struct Timeouts {
  /// Between asking processes to end and killing them.
  Duration grace = std::chrono::seconds(30);
  /// For a rank whose program has failed to get through its threads and atexit handlers.
  Duration linger = std::chrono::seconds(3);
  /// For the real cause to show itself, after a rank has failed only for losing a peer.
  Duration settle = std::chrono::seconds(5);
  /// For the nodes to collect their ranks' stacks.
  Duration inspect = std::chrono::seconds(3);
  /// Before a stopped rank is mentioned. Profilers stop their subject for moments.
  Duration pause = std::chrono::seconds(1);
  /// For processes to vanish after SIGKILL. One that is stuck in a driver never does.
  Duration kill = std::chrono::seconds(10);
  /// For the last snapshot to reach the disk, when no rank is left to wait for it.
  Duration save = std::chrono::minutes(30);
  /// After which a node that has not heard from us is sure to have killed its ranks.
  Duration heartbeat = std::chrono::seconds(10);
};

/// One run of all ranks, from their start until none of their processes is left. It does no I/O.
///
///   running -> settling -> inspecting -> stopping -> killing -> over
///
/// States are skipped when there is no need for them, but never repeated.
class Attempt {
 public:
  /// Each node is sent `start`, with its own place filled in. Appends to `actions`, now and in
  /// every later call. `watchdog` must outlive the attempt.
  Attempt(StartRanks start, const std::vector<Node>& nodes, const Timeouts& timeouts,
          Watchdog& watchdog, Actions& actions, Time now);

  void on_report(NodeId node, const NodeReport& report, Time now);
  void on_mpi_abort(int rank, std::int64_t code, Time now);
  void on_node_lost(NodeId node, const std::string& reason, Time now);
  void on_tick(Time now);

  /// Passes a signal to the ranks themselves.
  void forward(int signal) { tell_nodes(SignalRanks{number_, signal}); }

  /// Has the nodes report on their ranks, and returns how many were asked.
  int survey(Depth depth);
  void profile(std::int64_t steps, const std::vector<int>& ranks) {
    tell_nodes(ProfileRanks{number_, steps, ranks});
  }

  /// Begins an orderly stop, unless one is under way.
  void stop(int signal, Time now);
  void kill(Time now);

  Time deadline() const;
  int number() const { return number_; }
  int world_size() const { return static_cast<int>(ranks_.size()); }
  int node_count() const { return static_cast<int>(spans_.size()); }
  bool includes(NodeId node) const { return spans_.contains(node); }
  bool is_in_full_swing() const { return state_ == State::kRunning && ended_ == 0; }
  bool is_being_killed() const { return state_ >= State::kKilling; }
  bool is_over() const { return state_ == State::kOver; }

  /// What holds the job up, while it is stalled and left running. Otherwise empty.
  const std::string& stall() const { return stall_; }

  /// Whether every rank ended well without having been asked to.
  bool has_succeeded() const { return succeeded_; }

  /// Whether all that the attempt waits for is processes that are still writing.
  bool awaits_only_writers() const {
    return state_ == State::kStopping && !writers_.empty() && ended_ == world_size();
  }
  const std::vector<Leftover>& leftovers() const { return leftovers_; }

  /// Set if something went wrong before `stop` was called.
  std::optional<Failure> failure() const;

 private:
  enum class State { kRunning, kSettling, kInspecting, kStopping, kKilling, kOver };

  struct Pause {
    Time since;
    bool is_told = false;
  };

  /// A rank whose program has failed, and whose process is still there.
  struct Failing {
    RankEnd end;
    Time since;
    int order = 0;
  };

  void handle(NodeId node, const RankStarted& started, Time now);
  void handle(NodeId node, const RankPaused& paused, Time now);
  void handle(NodeId node, const RankEnded& ended, Time now);
  void handle(NodeId node, const RanksInspected& inspected, Time now);
  void handle(NodeId node, const RankFailing& failing, Time now);
  void handle(NodeId node, const StandbyReady& ready, Time now);
  void handle(NodeId node, const StillWriting& writing, Time now);
  void handle(NodeId node, const LeftoversEnded& ended, Time now);
  void handle(NodeId node, const NodeQuiet& quiet, Time now);
  bool is_about_own_ranks(NodeId node, const NodeReport& report) const;
  void on_deadline(Time now);
  void watch_pauses(Time now);
  Time deadline_of(const Pause& pause) const;
  void watch_failing(Time now);
  void notice_suspension(Time now);
  void note_end(int rank, const RankEnd& end, int order);
  void take_foreseen_end(int rank);
  void respond_to_end(int rank, Time now);
  void await_next_look(Time now);
  void request_progress(Depth depth);
  void stop_awaiting(NodeId node, Time now);
  void check_progress(Time now);
  void tell_of_stall();
  void inspect(Time now);
  void enter(State state, Time deadline);
  void tell_nodes(const NodeCommand& command);
  void record(const std::string& event, int rank, Record::Fields more = {});
  RankHistory& history(int rank) { return ranks_.at(static_cast<std::size_t>(rank)); }
  std::vector<int> living_ranks() const;
  /// Whether there are several ranks, and a signal has stopped them all.
  bool is_suspended() const {
    return pauses_.size() > 1 && std::ssize(pauses_) == world_size() - ended_;
  }

  int number_;
  std::map<NodeId, std::pair<int, int>>
      spans_;  // each node's first rank, and the one after its last
  Timeouts timeouts_;
  Watchdog& watchdog_;
  Actions& actions_;
  History ranks_;
  std::set<NodeId> busy_nodes_;
  std::set<NodeId> awaited_nodes_;  // that owe progress
  Depth awaited_depth_ = Depth::kProgress;
  std::map<int, Pause> pauses_;
  std::map<int, Failing> failing_;
  std::set<int> exited_;  // a rank that lingers is taken to have ended before it is here
  std::set<std::string> writers_;
  std::vector<Leftover> leftovers_;
  std::string stall_;
  Duration stalled_for_{};
  Time looked_at_;
  State state_ = State::kRunning;
  Time deadline_ = kNever;
  int ended_ = 0;
  int last_order_ = 0;
  bool succeeded_ = false;
  bool failed_ = false;
  std::optional<Failure> lost_node_;
};

}  // namespace dtrain::launch
