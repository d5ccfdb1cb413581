#pragma once

#include "launcher/supervisor/history.h"

namespace dtrain::launch {

inline constexpr int kExitHang = 124;

/// Names the rank that the others were waiting for. In order of trust: it is stopped, the flight
/// recorders show that it missed a collective or called another, it is handling an exception, it
/// has reported the least progress, its stack is the odd one out, or it has been idle the longest.
/// There must be a rank that was still running, or a Divergence.
Failure find_straggler(const History& history);

}  // namespace dtrain::launch
