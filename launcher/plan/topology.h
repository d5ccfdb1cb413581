#pragma once

#include "launcher/plan/numa.h"
#include "runtime/rank_environment.h"

namespace dtrain::launch {

/// Reads this machine's topology from /sys. GPUs are taken to be numbered in PCI order.
Topology read_topology(const Environment& environment);

}  // namespace dtrain::launch
