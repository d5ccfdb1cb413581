#pragma once

#include "launcher/supervisor/history.h"

namespace dtrain::launch {

/// Picks the root cause of an attempt in which a rank failed or, if none did, that hung.
/// The first rank to exit is often only the first to notice.
Failure assign_blame(const History& history);

/// Whether a rank failed of itself, before any was asked to stop.
bool has_own_failure(const History& history);

}  // namespace dtrain::launch
