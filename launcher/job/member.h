#pragma once

#include "launcher/plan/job.h"
#include "launcher/process/keeper_process.h"
#include "launcher/remote/agent_spec.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {

/// Joins a coordinator elsewhere and runs this node's ranks for it. `spec` is set for an agent
/// that ssh started, which leaves the talking to its launcher.
Verdict run_member(const KeeperProcess& keeper, Job job, const AgentSpec* spec);

}  // namespace dtrain::launch
