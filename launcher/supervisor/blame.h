#pragma once

#include "launcher/supervisor/history.h"

namespace dtrain::launch {

/// Picks the root cause of an attempt in which a rank failed or, if none did, that hung.
/// The first rank to exit is often only the first to notice.
Failure assign_blame(const History& history);

}  // namespace dtrain::launch
