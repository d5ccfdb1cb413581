#pragma once

#include <string>
#include <vector>

#include "launcher/plan/job.h"
#include "launcher/plan/placement.h"

namespace dtrain::launch {

/// Everything about how one rank starts. Making it does no I/O.
struct RankPlan {
  int rank = 0;
  std::vector<std::string> command;
  Environment variables;  ///< Set on top of the launcher's own.
  fs::path log_dir;
  std::string label;  ///< Goes before its lines on a terminal.

  fs::path error_file() const { return log_dir / "error.json"; }
};

RankPlan plan_rank(const Job& job, const Placement& placement, const StoreRoute& store,
                   int local_rank);

/// The plan as a comment and a command that a shell would run.
std::string describe(const RankPlan& plan);

}  // namespace dtrain::launch
