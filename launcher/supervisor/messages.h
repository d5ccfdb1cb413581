#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "dtrain/phase.h"
#include "launcher/plan/placement.h"
#include "launcher/plan/stream.h"
#include "runtime/transfer/messages.h"

// What the supervisor and a node's agent say to each other. Each message names its attempt, so one
// that arrives late cannot be mistaken for news of the next.
namespace dtrain::launch {

/// By folder, relative to the run directory.
using KnownCheckpoints = std::map<std::string, runtime::KnownCheckpoint>;

struct StartRanks {
  Placement placement;
  bool keeps_snapshots = false;  ///< Every rank is on the node where it was in the last attempt.
  KnownCheckpoints known_checkpoints;
  bool may_restart = false;  ///< Another attempt may follow, so a standby is worth its memory.
  RankZero rank_zero;        ///< The driver fills it in.
  std::vector<runtime::Recovery> recoveries;
};

/// The installed modules that a rank has imported, by name and in order.
struct RankImports {
  int attempt = 0;
  std::vector<std::string> modules;
  std::int64_t memory_bytes = 0;
};

/// Has a spare get ready to take a place in the next attempt.
struct StandBy {
  Placement likely_placement;
  RankImports imports;
};

/// A spare has come, so the ranks that run may be restarted after all.
struct ExpectRestart {};

/// Where nodes on other machines reach the coordinator, if there are any. The driver sends it.
struct OutsideAddress {
  std::string address;
};

/// For the ranks themselves, not their children.
struct SignalRanks {
  int attempt = 0;
  int signal = 0;
};

/// How closely ranks are looked at. Each includes the one before, and disturbs them a little more.
enum class Depth { kProgress, kCollectives, kStacks };

struct InspectRanks {
  int attempt = 0;
  Depth depth = Depth::kProgress;
};

struct ProfileRanks {
  int attempt = 0;
  std::int64_t steps = 0;
  std::vector<int> ranks;  ///< Empty for all.
};

/// Asks the ranks to end, and after them whatever they leave behind.
struct StopRanks {
  int attempt = 0;
  int signal = 0;
  bool after_failure = false;  ///< So they must not try to save together.
  bool after_success = false;
};

struct KillRanks {
  int attempt = 0;
};

/// Has a node upload a file to the mirror, if it has that file.
struct CarryFile {
  std::string key;
  std::string file;  ///< As the mirror's Python describes it. Empty if it is no longer wanted.
};

using runtime::SnapshotCommand;
using NodeCommand =
    std::variant<StartRanks, SignalRanks, InspectRanks, ProfileRanks, StopRanks, KillRanks,
                 SnapshotCommand, runtime::CopyCommand, StandBy, ExpectRestart, OutsideAddress>;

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

/// What PyTorch's flight recorder holds of one rank's latest collectives.
struct CollectiveLog {
  struct Call {
    std::int64_t number = 0;  ///< Counts from 1 within its group.
    std::string name;
    std::int64_t elements = 0;  ///< -1 if all that is known is that a peer sent more.
    std::string element_type;
    double entered_at = 0;  ///< Epoch seconds.
    bool is_done = false;
  };

  struct Group {
    std::string name;
    std::string backend;
    std::vector<int> members;  ///< Empty for the default group, or if they are not known.
    std::vector<Call> calls;   ///< Oldest first.
  };

  std::vector<Group> groups;
  bool is_making_group = false;  ///< It is in new_group, which the recorder does not see.

  /// A blocking send or recv that it is in.
  struct Exchange {
    std::string name;
    int peer = 0;
  };
  std::optional<Exchange> exchange;
};

struct LoaderWorker {
  std::string id;
  int pid = 0;
  std::string stack;  ///< From Python's faulthandler.
};

struct GpuUse {
  std::int64_t memory_bytes = 0;       ///< Of the rank's processes.
  std::optional<double> busy_percent;  ///< Of the device on which they hold most.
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
  std::int64_t memory_bytes = 0;  ///< From Depth::kCollectives on.
  bool is_training = false;       ///< It has shown a step, a phase or a collective.
  bool is_busy = false;           ///< While idle, it has been computing or moving data.
  bool is_checking_in = false;    ///< It waits for the others in its Checkpointer.
  bool is_attended = false;       ///< It waits for a person, at a prompt or in a debugger.
  std::optional<std::int64_t> standby_bytes;
  /// Over the attempt, for steps that are too slow to be counted between two looks.
  std::optional<double> steps_per_second;
  std::optional<double> data_wait;  ///< The share of its time that goes to waiting for its loader.

  // From Depth::kCollectives on.
  std::optional<CollectiveLog> collectives;
  std::optional<GpuUse> gpu;

  // At Depth::kStacks, as `stacks` is.
  std::string exception;  ///< The traceback of one that its main thread is handling.
  std::vector<LoaderWorker> loader_workers;
};

struct RanksInspected {
  int attempt = 0;
  Depth depth = Depth::kProgress;
  std::vector<RankProgress> ranks;
};

/// The training that a rank did, in seconds, if its program reports that.
struct WorkDone {
  double restored = 0;  ///< The time of the steps that it began from.
  double added = 0;
  double since_first_step = 0;  ///< From its beginning until the rank ended.
  double since_last_step = 0;   ///< From its end.
  double saving = 0;            ///< In which it stood still for snapshots and saves.

  /// What the probe knows of an unchanged program, in place of `restored` and `saving`.
  struct Steps {
    std::int64_t first = 0;  ///< By the optimizer's own count; 0 if it has none.
    std::int64_t count = 0;
  };
  std::optional<Steps> steps;
};

/// What a probe knows of the exception that has ended its program.
struct Incident {
  std::optional<std::int64_t> step;
  std::vector<std::int64_t> samples;  ///< Of that step, as indices in their dataset.
  bool is_repeatable = false;         ///< A restart would give the step the same state and data.
  bool is_not_finite = false;
  std::string origin;  ///< Of the value that is not finite, if a replay has found it.
  std::string advice;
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

  /// What a probe adds. Since it sees any uncaught exception, a traceback that was merely printed
  /// explains the end only if nothing came after it.
  struct Probed {
    std::string exit_message;  ///< The text that was given to sys.exit.
    std::string stdout_tail;
    PerStream<bool> stepped_after_output;
    std::optional<CollectiveLog> collectives;
    bool has_failed = false;  ///< The program had ended with an error before its process did.
    Incident incident;
  };
  std::optional<Probed> probed;
  /// Its Checkpointer has said that it waited for another rank in vain.
  enum class LostPeer { kNone, kGone, kSilent };
  LostPeer lost_peer = LostPeer::kNone;
  /// The driver sets this for a rank that exits with 0 between MPI_Init and MPI_Finalize.
  bool has_deserted_mpi = false;
  std::optional<std::int64_t> abort_code;  ///< That it gave to MPI_Abort.

  bool succeeded() const {
    return exit_code == 0 && signal == 0 && !has_deserted_mpi && !abort_code;
  }
  /// As a shell would report it.
  int status() const { return signal != 0 ? 128 + signal : exit_code; }
};

struct RankEnded {
  int attempt = 0;
  int rank = 0;
  RankEnd end;
};

/// A rank's program has ended with an error, but its process may linger in a thread or in atexit.
struct RankFailing {
  int attempt = 0;
  int rank = 0;
  std::optional<RankEnd> end;  ///< None once the Python has gone, and its shell script goes on.
};

/// A node has ranks that want the keyboard, or no longer has.
struct NodePrompting {
  int attempt = 0;
  bool is_prompting = false;
};

struct RankProfiled {
  int attempt = 0;
  int rank = 0;
  std::string host;
  std::string file;  ///< On that host. Empty if there is a `problem`.
  std::string problem;
};

/// A rank's runtime has come up with a world of another size than the job's.
struct WorldMismatch {
  int attempt = 0;
  int rank = 0;
  std::string runtime;
  std::int64_t size = 0;
  std::string remedy;
  bool is_unserved = false;  ///< No option of dtrain's could bring its ranks together.
};

/// A mistake that a rank can see by itself.
struct RankFinding {
  int attempt = 0;
  int rank = 0;
  std::string kind;
  std::int64_t step = 0;
  std::string message;
};

/// What only a comparison with the other `members` shows: replicas that differ, or equal inputs.
struct RankFingerprints {
  int attempt = 0;
  int rank = 0;
  std::string kind;          ///< Of the finding that may come of it.
  std::string subject;       ///< Tells several models apart.
  std::vector<int> members;  ///< Empty for all ranks.
  std::int64_t number = 0;   ///< The updates that the process has made.
  std::int64_t collectives = 0;
  std::int64_t step = 0;
  std::vector<std::int64_t> values;
  std::string rates;
  // Only the first member sends these.
  std::vector<std::string> names;  ///< Of the values.
  std::string advice;
};

/// Something to tell the user, once in a job for each subject.
struct RankNotice {
  int attempt = 0;
  int rank = 0;
  std::string subject;
  std::string text;
};

struct StandbyReady {
  int attempt = 0;
  int rank = 0;
  int pid = 0;
  std::int64_t memory_bytes = 0;
};

/// How far the second copy of the state lags behind.
struct CopyStatus {
  std::int64_t step = 0;
  double age_seconds = 0;  ///< Since the ranks were at that step.
};

/// StopRanks has spared a failed rank, or what successful ranks have left behind.
struct StillWriting {
  int attempt = 0;
  std::string who;
};

/// The names of processes that outlived a node's ranks, and have been asked to end.
struct LeftoversEnded {
  int attempt = 0;
  std::vector<std::string> names;
};

/// Answers StopRanks and KillRanks, once the node has no process of the attempt left.
struct NodeQuiet {
  int attempt = 0;
};

struct FileCarried {
  std::string key;
  bool has_arrived = false;
};

using runtime::SnapshotReport;
using NodeReport =
    std::variant<RankStarted, RankPaused, RanksInspected, RankEnded, NodeQuiet,
                 runtime::RestoreEnded, SnapshotReport, RankFailing, NodePrompting, RankProfiled,
                 StandbyReady, RankImports, runtime::CopyReport, WorldMismatch, StillWriting,
                 LeftoversEnded, RankFinding, RankFingerprints, RankNotice, FileCarried>;

}  // namespace dtrain::launch
