#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "dtrain/files.h"
#include "runtime/rank/cgroups.h"
#include "runtime/rank/environment.h"

namespace dtrain::launch {

/// What a plan needs to know about the node that it runs on.
struct Machine {
  std::string host;
  int cores = 1;  ///< That this process may use, by affinity and the quotas of its cgroups.
  /// How many more files this process could open, with its limit raised as far as it may be.
  std::int64_t spare_descriptors = std::numeric_limits<std::int64_t>::max();
  fs::path launcher;
  Environment environment;

  static Machine detect();
};

/// Looks `name` up in the environment's PATH unless it has a slash. Empty if it is not there.
fs::path find_program(const std::string& name, const Environment& environment);

/// A file of the cgroup that this process has for `controller`, under either cgroup version.
/// Empty if there is none.
std::string read_cgroup_file(const std::string& controller, const std::string& v1_file,
                             const std::string& v2_file);

}  // namespace dtrain::launch
