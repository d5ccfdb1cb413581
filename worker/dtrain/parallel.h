#pragma once

#include <functional>

#include "dtrain/config/launch_options.h"
#include "dtrain/distributed/group.h"

namespace dtrain {

struct ParallelOptions {
  /// Ranks to start. With 0 the function runs in this process. Under a launcher it always does.
  int nproc_per_node = 0;

  /// With fork the ranks are copies of this process, and share what it has built. With spawn each
  /// runs the program from its beginning, with the same arguments, until it reaches this call.
  StartMethod start_method = StartMethod::kFork;

  GroupOptions group;

  /// Any other option of `dtrain launch`, such as `max_restarts`, `nnodes` or `run_dir`.
  LaunchOptions launch;
};

/// Runs a function on every rank, supervised as by `dtrain launch`. Link `dtrain::parallel`.
class Parallel {
 public:
  explicit Parallel(ParallelOptions options = {}) : options_(std::move(options)) {}

  /// `body` gets the whole job, which is also `world()`. Returns the job's exit status, after a
  /// report of the root cause if it is not 0. Ranks that this starts never return from it. A rank
  /// in which `body` throws ends as `run_as_rank` says, and so does one that is this process.
  [[nodiscard]] int run(const std::function<void(const Group&)>& body) const;

 private:
  ParallelOptions options_;
};

}  // namespace dtrain
