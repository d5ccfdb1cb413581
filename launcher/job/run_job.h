#pragma once

#include <string>

#include "launcher/plan/job.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {

/// Runs `job` to its end, with its output on this process's stdout and stderr. When this returns
/// no process of the job is left. It forks, so call it before starting threads.
/// Throws InputError if the job cannot begin.
Verdict run_job(Job job);

/// Each rank's command and environment, as `--dry-run` prints them.
std::string describe_job(Job job);

}  // namespace dtrain::launch
