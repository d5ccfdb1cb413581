#pragma once

#include <optional>
#include <string>
#include <vector>

namespace dtrain::launch {

enum class FailureKind {
  kExit,
  kException,
  kSignal,
  kOutOfMemory,
  kCannotStart,
  kLostPeer,
  kLeftEarly,
  kHang,
  kNodeLost,
  kRendezvous,
  kMismatch,
  kCheckpointLost,
  kNotFinite,
  kFinding,
};

/// As in summary.json.
const char* name_of(FailureKind kind);

/// Why an attempt failed.
struct Failure {
  FailureKind kind = FailureKind::kExit;
  std::optional<int> rank;  ///< None if no rank is at fault.
  std::string host;
  int pid = 0;
  std::string how;                   ///< Completes "rank 1 ...".
  std::string message;               ///< Its exception or its last words, in one line.
  std::vector<std::string> quote;    ///< The lines of its stderr that matter.
  std::vector<std::string> context;  ///< What other ranks did or saw.
  std::string error_file;            ///< Its content.
  std::string log_dir;
  int exit_code = 1;
  bool permanent = false;  ///< A restart would end the same way.

  std::optional<std::int64_t> step;
  std::vector<std::int64_t> samples;
  bool is_repeatable = false;  ///< A restart gives that step the same state and data.

  std::vector<int> also_failed;
  std::vector<int> lost_peer;
  std::vector<int> stopped;

  bool has_raised = false;  ///< It still ran, and `message` is an exception that it was handling.
  bool is_guess = false;    ///< Nothing set it apart from the others.

  /// "rank 1 on host".
  std::string subject() const;

  /// `how` and `message` in one line.
  std::string detail() const;
};

/// Where a job's time went, in seconds. Only programs that report their steps have the optional
/// parts.
struct Accounts {
  struct Loss {
    int attempt = 0;
    std::optional<int> rank;
    FailureKind kind = FailureKind::kExit;
    std::optional<double> seconds;  ///< Without steps, and in steps that had to be repeated.
  };

  double wall_seconds = 0;
  std::optional<double> useful_seconds;  ///< In steps, each counted once.
  std::optional<double> saving_seconds;  ///< Standing still for snapshots and saves.
  std::vector<Loss> losses;
};

/// A mistake that raises nothing.
struct CheckFinding {
  std::string kind;
  std::int64_t step = 0;
  std::vector<int> ranks;
  std::string message;  ///< What was seen, the likely cause and the remedy.
};

/// "same_data at step 4, on ranks 0-1: ...".
std::string describe(const CheckFinding& finding);

struct LostSave {
  std::int64_t step = 0;
  std::string detail;
};

/// A process that outlived the ranks, and that dtrain ended.
struct Leftover {
  std::string host;
  std::string name;
  bool was_writing = false;
};

struct Verdict {
  enum class Status { kSucceeded, kFailed, kStopped };

  Status status = Status::kSucceeded;
  int exit_code = 0;
  int restarts = 0;
  int world_size = 0;
  std::optional<Failure> failure;
  Accounts accounts;
  bool is_refused = false;  ///< The job could not resume its run, and leaves no trace in it.
  std::vector<std::string> left_out;  ///< Hosts that kept being the root cause.
  std::string warning;                ///< That the ranks did not form one world.
  std::vector<LostSave> lost_saves;
  std::vector<CheckFinding> findings;
  std::vector<Leftover> leftovers;  ///< Of the last attempt.
};

const char* name_of(Verdict::Status status);

/// "rank 3", "ranks 0-2, 5". A long list is cut short.
std::string describe_ranks(const std::vector<int>& ranks);

/// The lines of a report that say who is at fault, and what speaks for that.
std::string describe_cause(const Failure& failure, std::string_view title = "root cause: ");

/// What a job ends by saying: why it failed, which hosts it left out, and its warning. It may be
/// empty.
std::string describe(const Verdict& verdict);

/// The report that a failed job ends with.
std::string describe(const Failure& failure, int restarts);

}  // namespace dtrain::launch
