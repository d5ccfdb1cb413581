#pragma once

#include <optional>
#include <string>

#include "runtime/rank/environment.h"

namespace dtrain::launch {

/// What srun, mpirun or Kubernetes says about the launchers that it has started. Each is one node.
struct SchedulerPlace {
  std::string name;
  int count = 1;  ///< 0 if it does not say.
  int rank = 0;
  std::string first_host;  ///< Empty if it does not say.
  std::string job_id;      ///< Likewise.
};

/// Nothing unless one of them started this process. A batch script's own shell does not count, and
/// nor does that of `srun --pty`, which it tells by this process's terminal and group.
std::optional<SchedulerPlace> read_scheduler(const Environment& environment);

}  // namespace dtrain::launch
