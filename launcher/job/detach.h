#pragma once

#include "launcher/plan/job.h"

namespace dtrain::launch {

/// Runs `job` in a session of its own, with its output in the run directory's console.log. In this
/// process it prints that directory and returns 0 once the job is under way; if the job ends
/// before that, it passes on its words and its status. Throws InputError.
int run_detached(Job job);

}  // namespace dtrain::launch
