#pragma once

#include <algorithm>
#include <map>

#include "launcher/supervisor/roster.h"
#include "runtime/transfer/messages.h"

namespace dtrain::launch {

/// How far the training of one folder has come.
struct Mark {
  int attempt = 0;  ///< The last that looked for its state on the nodes.
  /// The step that it began after. It cuts the metrics there, so the later snapshots of earlier
  /// attempts are void.
  std::int64_t began_after = 0;
  std::int64_t copied = 0;  ///< Of the last state that was on two nodes.

  bool operator==(const Mark&) const = default;
};

/// By the key of the folder.
using Marks = std::map<std::string, Mark>;

struct PlannedRecovery {
  /// Something that only one node holds.
  struct Part {
    NodeId holder = 0;
    int rank = 0;
    bool with_shared = false;
  };

  runtime::Recovery recovery;
  double age_seconds = 0;  ///< Of its snapshot.
  std::vector<Part> lone_parts;
  std::set<NodeId> checkpoint_holders;

  std::int64_t step() const {
    return std::max(recovery.snapshot ? recovery.snapshot->step : 0,
                    recovery.checkpoint ? recovery.checkpoint->step : 0);
  }
  bool has_newer_snapshot() const {
    return recovery.snapshot &&
           (!recovery.checkpoint || recovery.snapshot->step > recovery.checkpoint->step);
  }
};

/// For each folder, the newest snapshot of which the nodes hold every part, and the newest
/// checkpoint. A void snapshot is taken only if nothing else is left.
std::map<std::string, PlannedRecovery> plan_recoveries(
    const std::map<NodeId, runtime::Holdings>& holdings, const Marks& marks);

}  // namespace dtrain::launch
