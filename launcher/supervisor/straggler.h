#pragma once

#include "launcher/supervisor/history.h"

namespace dtrain::launch {

inline constexpr int kExitHang = 124;

/// Of the ranks that were still running, of which there must be one, names the one that the others
/// were waiting for. In order of trust: it is stopped, it has reported the least progress, its
/// stack is the odd one out, or it has been idle the longest.
Failure find_straggler(const History& history);

}  // namespace dtrain::launch
