#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/observe/control.h"
#include "launcher/observe/history.h"

namespace dtrain::launch {

struct RankStatus {
  std::int64_t rank = 0;
  std::string host;
  std::int64_t pid = 0;
  std::string
      state;  ///< "running", "paused", "silent" (its node did not answer), "exited" or "gone".
  std::string activity;  ///< Such as "evaluating", or how it exited.
  std::optional<std::int64_t> step;
  std::optional<double> steps_per_second;
  std::optional<std::int64_t> memory_bytes;
  int restarts = 0;
  bool is_straggler = false;
  std::optional<GpuUse> gpu;
  std::optional<std::int64_t> standby_bytes;
  std::optional<double> data_wait;
};

struct RunStatus {
  std::string run;
  std::string state;
  std::int64_t attempt = 0;
  std::int64_t restarts = 0;
  std::string root_cause;
  std::string warning;
  std::vector<LostSave> lost_saves;
  std::vector<CheckFinding> findings;
  std::vector<RankStatus> ranks;
  std::string stall;
  std::optional<CopyStatus> copy;
  std::optional<MirrorState> mirror;
  std::map<std::string, RunHistory::Latest> metrics;  ///< By split.
};

/// Joins a run's files with two looks at its ranks. Ranks that step together have one rate, so a
/// straggler is one that is paused, that the others wait for, or that computes for far longer.
RunStatus assess(const RunHistory& history, const Survey& before, const std::optional<Survey>& now);

std::string to_table(const RunStatus& status, bool in_colour);
std::string to_json_line(const RunStatus& status);

}  // namespace dtrain::launch
