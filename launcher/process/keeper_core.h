#pragma once

#include <sys/types.h>

#include <deque>
#include <map>
#include <set>
#include <utility>

#include "launcher/process/keeper_messages.h"
#include "launcher/process/write_watch.h"
#include "launcher/supervisor/lease.h"

namespace dtrain::launch::keeper {

// What the keeper's core asks its driver to do.

/// Starts the template of the latest StartTemplate.
struct LoadTemplate {};
/// Kills the template, and listens to it no more.
struct DropTemplate {};

/// Starts the process of the latest StartStandby, and calls `on_standby_spawned` if that works.
struct SpawnStandby {
  int local_rank = 0;
};

/// These two start the rank of an earlier Start.
struct Spawn {
  int local_rank = 0;
};
struct Fork {
  int local_rank = 0;
};

struct SendSignal {
  pid_t pid = 0;
  int signal = 0;
};

/// Sends the signal if the process has a handler for it, and then calls `on_signal_taken`.
struct OfferSignal {
  pid_t pid = 0;
  int signal = 0;
};

struct StopGroup {
  pid_t leader = 0;
  int signal = 0;
};

/// Asks every process of the attempt to end, once, except for those in the `spared` process groups,
/// and the `writers` among the children with all below them.
struct Sweep {
  int attempt = 0;
  std::set<pid_t> spared;
  std::set<pid_t> writers;
};

/// Calls `on_looked` with what those ranks do, or all children of the attempt if there are none.
struct LookForWrites {
  std::vector<pid_t> ranks;
};

/// Kills a child, and the group that it leads.
struct KillChild {
  pid_t pid = 0;
};

/// Kills every child of the attempt.
struct KillChildren {};

/// Sends SIGSTOP or SIGCONT to every process of the attempt.
struct SignalAll {
  int signal = 0;
};

struct Exit {};

using Action = std::variant<Report, LoadTemplate, DropTemplate, SpawnStandby, Spawn, Fork,
                            SendSignal, OfferSignal, StopGroup, Sweep, KillChild, KillChildren,
                            SignalAll, Exit, LookForWrites>;

/// The keeper's decisions: how ranks start, and how they and all that they started are ended.
///
/// It does no I/O and reads no clock. Its driver tells it what happened, carries out
/// `take_actions()`, and calls `on_tick` at `deadline()`.
class Core {
 public:
  void on_request(const Request& request, Time now);
  void on_agent_gone(Time now);

  /// These two answer Spawn.
  void on_spawned(int local_rank, pid_t pid);
  void on_not_spawned(int local_rank, int error);

  void on_standby_spawned(int local_rank, pid_t pid) { standbys_[pid] = local_rank; }
  bool is_rank(pid_t pid) const { return ranks_.contains(pid); }
  bool has_standbys() const { return !standbys_.empty(); }
  /// Standbys, like the template, belong to no attempt.
  bool is_standby(pid_t pid) const { return standbys_.contains(pid); }

  void on_template_ready();
  /// Answers the oldest Fork. Returns false if there is none.
  bool on_forked(pid_t pid);
  void on_template_gone(const std::string& reason);

  /// For any child that has ended, been stopped or gone on.
  void on_child_status(pid_t pid, int wait_status);
  void on_signal_taken(pid_t pid, int signal);
  void on_looked(const std::map<pid_t, Seen>& found, Time now);

  /// The lease has run out, so the ranks must not be woken.
  bool is_holding() const { return held_.has_value(); }

  /// While this holds, the driver calls `on_reaped` after every event.
  bool is_ending() const { return state_ != State::kKeeping; }
  /// `has_children` counts only those of the attempt.
  void on_reaped(bool has_children);

  void on_tick(Time now);
  Time deadline() const;
  std::vector<Action> take_actions() { return std::exchange(actions_, {}); }

 private:
  enum class State {
    kKeeping,    // There is nothing to do but report.
    kStopping,   // The ranks have been asked to end.
    kFollowing,  // They have ended, and their helpers get a moment to do so too.
    kSweeping,   // What was left has been asked to end.
    kKilling,
  };
  enum class Template { kNone, kLoading, kReady };

  /// A rank that lingers, or a child that the ranks have left behind.
  struct Watched {
    Time since;
    Time spared_until;
    bool has_written = false;
    bool has_napped = false;
    bool is_told = false;
    bool is_done = false;  ///< Only the end of its process is left.
  };

  void handle(const StartTemplate& start, Time now);
  void handle(const Start& start, Time now);
  void handle(const Signal& signal, Time now);
  void handle(const Stop& stop, Time now);
  void handle(const Kill& kill, Time now);
  void handle(const Deadline& deadline, Time now);
  void handle(const WatchLease& /*watch*/, Time /*now*/) {}
  void handle(const StartStandby& standby, Time now);
  void handle(const DropStandby& drop, Time now);
  void handle(const Lingers& lingers, Time now);

  void watch_lease(Time now);
  bool needs_lease() const { return has_ranks() && state_ != State::kKilling; }
  void report(Report message);
  std::optional<pid_t> take_standby(int local_rank);
  void settle_unforked_ranks();
  void stop_rank(pid_t pid);
  void sweep();
  void look(Time now);
  void end_the_idle(Time now);
  void offer_held_signals(Time now);
  bool is_forking() const { return template_ == Template::kReady && !unforked_.empty(); }
  bool has_ranks() const { return !ranks_.empty() || is_forking(); }

  std::vector<Action> actions_;
  State state_ = State::kKeeping;
  Template template_ = Template::kNone;
  int attempt_ = 0;
  int stop_signal_ = 0;
  bool spares_leftovers_ = false;
  bool is_abandoned_ = false;

  std::deque<int> unforked_;
  std::map<pid_t, int> ranks_;
  std::map<pid_t, int> standbys_;  // -1 for one that has been killed
  std::map<pid_t, int> early_statuses_;
  std::set<pid_t> stopped_groups_;
  std::map<pid_t, Watched> watched_;
  std::map<int, std::set<int>> held_signals_;  // by local rank

  Time lease_ends_at_ = kNever;
  Duration patience_{};
  std::optional<Silence> held_;
  Time sweep_at_ = kNever;
  Time look_at_ = kNever;
  Time exit_at_ = kNever;
  Time offer_at_ = kNever;
  Time mention_at_ = kNever;
};

}  // namespace dtrain::launch::keeper
