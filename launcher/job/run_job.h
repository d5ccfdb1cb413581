#pragma once

#include <functional>
#include <string>

#include "launcher/plan/job.h"
#include "launcher/remote/agent_spec.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {

/// Runs this launcher's part of `job` to its end, with the output on this process's stdout and
/// stderr. When this returns no process of it is left. It forks, so call it before starting
/// threads. Throws InputError if the job cannot begin.
///
/// If the job forks, `rank_main` makes its ranks copies of this process that run that function.
Verdict run_job(Job job, const std::function<void()>& rank_main = {});

/// The same for an agent that ssh has started. One InputError lists all that its host lacks.
Verdict run_ssh_agent(const AgentSpec& spec);

/// Each rank's command and environment, as `--dry-run` prints them.
std::string describe_job(Job job);

}  // namespace dtrain::launch
