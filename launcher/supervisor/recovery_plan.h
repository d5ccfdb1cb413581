#pragma once

#include <map>

#include "launcher/supervisor/roster.h"
#include "runtime/copy/messages.h"

namespace dtrain::launch {

struct PlannedRecovery {
  runtime::Recovery recovery;
  double age_seconds = 0;  ///< Of its snapshot.

  bool has_newer_snapshot() const {
    return recovery.snapshot &&
           (!recovery.checkpoint || recovery.snapshot->step > recovery.checkpoint->step);
  }
};

/// For each folder, the newest snapshot of which the nodes hold every part, and the newest
/// checkpoint.
std::vector<PlannedRecovery> plan_recoveries(const std::map<NodeId, runtime::Holdings>& holdings);

}  // namespace dtrain::launch
