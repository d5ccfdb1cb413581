#pragma once

#include <optional>
#include <string>

#include "launcher/plan/gpus.h"
#include "launcher/plan/numa.h"
#include "runtime/rank/environment.h"

namespace dtrain::launch {

/// Of the CPUs that this process may use. It is read from /sys and not through hwloc, which would
/// tie the launcher to more than glibc.
Topology read_topology(const VisibleGpus& gpus = {});

/// Open MPI takes the launcher for one rank, and by default binds it to one core or socket. This
/// gives it its share of the CPUs that mpirun has here. Returns what to tell the user, if it did.
std::optional<std::string> undo_default_mpi_binding(const Environment& environment);

/// A warning, if mpirun has bound the launcher to one core, or to fewer CPUs than it has ranks.
std::optional<std::string> check_mpi_binding(const Environment& environment, int ranks);

}  // namespace dtrain::launch
