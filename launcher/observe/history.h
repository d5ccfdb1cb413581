#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/run_directory.h"
#include "launcher/observe/curve.h"
#include "launcher/observe/saves.h"
#include "launcher/observe/settings.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {

/// What a run directory says, whether or not its job has ended. Damaged parts are left out.
struct RunHistory {
  struct Rank {
    std::string host;
    std::int64_t pid = 0;
    std::optional<std::int64_t> exit_code;
    bool is_paused = false;
    int starts = 0;  ///< In the latest job.
  };

  struct Logs {
    std::string host;
    fs::path folder;  ///< Empty if an earlier release ran the rank.
  };

  struct Attempt {
    std::int64_t number = 0;
    double began = 0;  ///< Epoch seconds.
    double ended = 0;  ///< For the one that runs, when it was last heard of.
    std::int64_t world_size = 0;
    std::string outcome;  ///< "failed", "regrouped", a job's status, or empty while it runs.
    std::string failure;
    std::optional<double> seconds_lost;
    std::map<std::int64_t, Logs> logs;  ///< By rank.
  };

  /// The time that all attempts took.
  double seconds() const {
    double sum = 0;
    for (const Attempt& attempt : attempts) sum += attempt.ended - attempt.began;
    return sum;
  }

  std::string name;
  /// "running", a status of summary.json, "died" if there is no verdict, or "ended" if the run has
  /// been removed, as a temporary one is with its job.
  std::string state;
  std::vector<Attempt> attempts;
  std::optional<double> began;             ///< Epoch seconds.
  std::map<std::int64_t, Rank> ranks;      ///< Of the last attempt.
  std::int64_t restarts = 0;               ///< Of the last job.
  std::int64_t earlier_restarts = 0;       ///< Of the jobs that it resumed.
  std::optional<std::int64_t> saved_step;  ///< Of the latest checkpoint.
  std::optional<double> goodput;
  std::string warning;
  std::vector<LostSave> lost_saves;    ///< Of the last job.
  std::vector<CheckFinding> findings;  ///< Of all jobs, since what they did to the weights stays.
  std::string root_cause;
  std::optional<std::int64_t> failing_step;
  std::int64_t failing_rank = 0;
  std::vector<std::string> root_cause_quote;

  // These need Detail::kWithSettings.
  RunSettings settings;
  std::optional<MirrorState> mirror;
  std::string parent;  ///< The run that it was forked from, if any.
  std::int64_t forked_at = 0;
  std::optional<std::int64_t> last_step;
  /// What the end of metrics.jsonl has of each figure, by split and name. A value that was not
  /// finite is NaN.
  struct Latest {
    std::int64_t step = 0;
    std::map<std::string, double> values;
  };
  std::map<std::string, Latest> latest;

  // These need Detail::kWithMetrics.
  /// Over steps, by figure, such as "train/loss", and then by fold; a run without folds has only
  /// fold 0.
  std::map<std::string, std::map<int, Curve>> curves;
  /// Further trainings stand where folds would. These are their folders' names.
  std::map<int, std::string> training_names;
  /// Steps per second over the seconds since the run began, by attempt.
  std::map<std::int64_t, Curve> throughput;
};

/// Whether a launcher or a worker has written there. Throws std::system_error.
bool is_run(const RunDirectory& run);

/// Throws InputError if `path` holds no run.
RunDirectory open_run(const fs::path& path);

/// Each has all that those before it have.
enum class Detail { kEventsOnly, kWithSettings, kWithMetrics };

RunHistory read_history(const RunDirectory& run, Detail detail = Detail::kEventsOnly);

}  // namespace dtrain::launch
