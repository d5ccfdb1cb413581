#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "dtrain/phase.h"
#include "launcher/plan/placement.h"
#include "runtime/snapshot/messages.h"

// What the supervisor and a node's agent say to each other. Each message names its attempt, so one
// that arrives late cannot be mistaken for news of the next.
namespace dtrain::launch {

/// By folder, relative to the run directory.
using KnownCheckpoints = std::map<std::string, runtime::KnownCheckpoint>;

struct StartRanks {
  Placement placement;
  bool keeps_snapshots = false;  ///< Every rank is on the node where it was in the last attempt.
  KnownCheckpoints known_checkpoints;
  /// Where nodes on other machines reach the coordinator, if there are any. The driver fills it in.
  std::string outside_address;
};

/// For the ranks themselves, not their children.
struct SignalRanks {
  int attempt = 0;
  int signal = 0;
};

struct InspectRanks {
  int attempt = 0;
  bool with_stacks = false;
};

/// Asks the ranks to end, and after them whatever they leave behind.
struct StopRanks {
  int attempt = 0;
  int signal = 0;
  bool after_failure = false;  ///< So they must not try to save together.
};

struct KillRanks {
  int attempt = 0;
};

using SnapshotCommand =
    std::variant<runtime::CommitSnapshot, runtime::SaveSnapshot, runtime::AbandonSave>;

using NodeCommand =
    std::variant<StartRanks, SignalRanks, InspectRanks, StopRanks, KillRanks, SnapshotCommand>;

struct RankStarted {
  int attempt = 0;
  int rank = 0;
  int pid = 0;
  std::string log_dir;
};

struct RankPaused {
  int attempt = 0;
  int rank = 0;
  int signal = 0;  ///< 0 when it runs again.
};

/// Where a running rank is.
struct RankProgress {
  int rank = 0;
  double idle_seconds = 0;
  std::int64_t phases_entered = 0;  ///< 0 for a program that does not report them.
  std::int64_t step = 0;
  Phase phase = Phase::kStarting;
  std::string stacks;   ///< From Python's faulthandler.
  double taken_at = 0;  ///< Seconds on its node's steady clock.
  double seconds_on_its_own = 0;
  std::int64_t memory_bytes = 0;
};

struct RanksInspected {
  int attempt = 0;
  bool with_stacks = false;
  std::vector<RankProgress> ranks;
};

/// The training that a rank did, in seconds, if its program reports that.
struct WorkDone {
  double restored = 0;  ///< The time of the steps that it began from.
  double added = 0;
  double since_first_step = 0;  ///< From its beginning until the rank ended.
  double since_last_step = 0;   ///< From its end.
  double saving = 0;            ///< In which it stood still for snapshots and saves.
};

/// How a rank ended, with the evidence that its node could find.
struct RankEnd {
  int exit_code = 0;
  int signal = 0;
  std::string start_error;  ///< Set if it never ran.
  std::string stderr_tail;
  std::string error_file;
  bool killed_for_memory = false;
  std::optional<WorkDone> work;

  bool succeeded() const { return exit_code == 0 && signal == 0; }
  /// As a shell would report it.
  int status() const { return signal != 0 ? 128 + signal : exit_code; }
};

struct RankEnded {
  int attempt = 0;
  int rank = 0;
  RankEnd end;
};

/// Answers StopRanks and KillRanks, once the node has no process of the attempt left.
struct NodeQuiet {
  int attempt = 0;
};

using SnapshotReport = std::variant<runtime::SnapshotReady, runtime::SaveEnded>;

using NodeReport = std::variant<RankStarted, RankPaused, RanksInspected, RankEnded, NodeQuiet,
                                runtime::RestoreEnded, SnapshotReport>;

}  // namespace dtrain::launch
