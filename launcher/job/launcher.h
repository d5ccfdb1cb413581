#pragma once

#include "launcher/plan/job.h"
#include "launcher/process/keeper_process.h"
#include "launcher/remote/agent_spec.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {

/// Takes this node's part in the job to its end, as coordinator or member, and under as many
/// coordinators as it comes to. Without a `keeper` it only coordinates its hosts. `spec` is set for
/// an agent that ssh started. Throws InputError if the job cannot begin.
Verdict take_part(const KeeperProcess* keeper, Job job, const AgentSpec* spec = nullptr);

}  // namespace dtrain::launch
