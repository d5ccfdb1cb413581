#pragma once

#include "launcher/plan/job.h"
#include "launcher/process/keeper_process.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {

/// Runs the job's supervisor and store. With a `keeper` this machine is also one of the nodes.
/// Throws InputError, and in particular store::AddressInUse.
Verdict run_coordinator(const KeeperProcess* keeper, Job job);

}  // namespace dtrain::launch
