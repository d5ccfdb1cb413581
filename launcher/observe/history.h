#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/run_directory.h"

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

  struct Attempt {
    std::int64_t number = 0;
    double began = 0;  ///< Epoch seconds.
    double ended = 0;  ///< For the one that runs, when it was last heard of.
    std::int64_t world_size = 0;
    std::string outcome;  ///< "failed", "regrouped", a job's status, or empty while it runs.
    std::string failure;
    std::optional<double> seconds_lost;
  };

  struct Point {
    double step;
    double value;
  };

  std::string name;
  std::string state;  ///< "running", a status of summary.json, or "died" if there is no verdict.
  std::vector<Attempt> attempts;
  std::map<std::int64_t, Rank> ranks;  ///< Of the last attempt.
  std::int64_t restarts = 0;
  std::optional<double> goodput;
  std::string root_cause;
  std::vector<std::string> root_cause_quote;
  std::string config;

  /// By figure, such as "test/accuracy", and then by fold; a run without folds has only fold 0.
  std::map<std::string, std::map<int, std::vector<Point>>> curves;
};

/// Throws InputError if `path` holds no run.
RunDirectory open_run(const fs::path& path);

enum class Detail { kEventsOnly, kWithMetrics };

RunHistory read_history(const RunDirectory& run, Detail detail = Detail::kEventsOnly);

}  // namespace dtrain::launch
