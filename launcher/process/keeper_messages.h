#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "runtime/rank/fork_protocol.h"

// What an agent and its keeper say to each other.
namespace dtrain::launch::keeper {

/// Comes with three descriptors, as Start does. The template lives on across attempts.
struct StartTemplate {
  std::vector<std::string> command;
  Environment environment;
  std::vector<int> ignored_signals;
};

/// Comes with three descriptors: the rank's stdin, stdout and stderr.
struct Start {
  int attempt = 0;
  int local_rank = 0;
  forking::Request fork;  ///< Used if there is a template, and for its `cpus` in any case.
  std::vector<std::string> command;
  Environment environment;
  std::vector<int> ignored_signals;
};

/// Starts a process that outlives the attempt, and is the rank of the next Start for its local rank
/// if it still lives then. Comes with four descriptors: those of Start, and its socket to the
/// agent.
struct StartStandby {
  Start start;
};

struct DropStandby {
  int local_rank = 0;
};

/// Sends `signal` to all ranks, but not to their children.
struct Signal {
  int signal = 0;
  /// The signal would kill a rank that is still starting, so it waits until the rank has a handler.
  /// Behind a shell script that has none, a Python that has one gets it.
  bool needs_handler = false;
};

/// A rank's program has failed, and its threads and exit handlers have begun, or are done.
struct Lingers {
  int local_rank = 0;
  bool does = true;
};

/// Sends `signal` to each rank's process group, then SIGTERM to whatever outlives the ranks. A rank
/// that lingers is spared for as long as it writes.
struct Stop {
  int attempt = 0;
  int signal = 0;
  bool after_success = false;  ///< Then so is what the ranks have left behind.
};

/// SIGKILL for every descendant but the template and the standbys, until none is left.
struct Kill {
  int attempt = 0;
};

/// The ranks stand still from this time on, unless a later one is heard of. If they stand still and
/// nothing is heard for `patience`, everything is killed. That holds even if the agent is frozen.
struct Deadline {
  std::int64_t steady_nanoseconds = 0;
  int first_attempt = 0;  ///< Ranks of an earlier one are killed.
  std::int64_t patience_nanoseconds = 0;
};

/// Comes with a socket on which Deadlines arrive, from a thread that nothing holds up.
struct WatchLease {};

using Request = std::variant<StartTemplate, Start, Signal, Stop, Kill, Deadline, StartStandby,
                             DropStandby, WatchLease, Lingers>;

struct Started {
  int attempt = 0;
  int local_rank = 0;
  int pid = 0;
};

struct NotStarted {
  int attempt = 0;
  int local_rank = 0;
  int error = 0;  ///< An errno.
};

/// Also for a rank that was stopped before it could start.
struct Exited {
  int attempt = 0;
  int local_rank = 0;
  int wait_status = 0;
};

struct Paused {
  int attempt = 0;
  int local_rank = 0;
  int signal = 0;  ///< 0 when it runs again.
};

/// A signal has long been waiting for this rank, and perhaps others, to install a handler.
struct SignalHeld {
  int attempt = 0;
  int local_rank = 0;
  int signal = 0;
};

/// Ranks are spawned from now on.
struct TemplateGone {
  int attempt = 0;
  std::string reason;
  bool had_worked = false;
};

/// Processes that outlived the ranks, and have been asked to end.
struct Leftovers {
  int attempt = 0;
  std::vector<std::string> names;
};

/// Stop has spared something.
struct StillWriting {
  int attempt = 0;
  int local_rank = -1;  ///< -1 for what the ranks have left behind.
};

/// Answers Stop and Kill, once no descendant but the template and the standbys is left.
struct Quiet {
  int attempt = 0;
};

using Report = std::variant<Started, NotStarted, Exited, Paused, SignalHeld, TemplateGone,
                            Leftovers, Quiet, StillWriting>;

}  // namespace dtrain::launch::keeper
