#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "dtrain/files.h"
#include "runtime/rank_environment.h"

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

struct Memory {
  std::int64_t total = 0;
  std::int64_t available = 0;  ///< Counting what the kernel can reclaim.
};

/// In bytes: the machine's, or the cgroup's where that has less.
Memory read_memory();

/// Looks `name` up in the environment's PATH unless it has a slash. Empty if it is not there.
fs::path find_program(const std::string& name, const Environment& environment);

/// The number on the line that begins with `label`, in one of the kernel's tables; 0 without one.
std::int64_t number_after(const std::string& table, const std::string& label);

/// A file of the cgroup that this process has for `controller`, under either cgroup version.
/// Empty if there is none.
std::string read_cgroup_file(const std::string& controller, const std::string& v1_file,
                             const std::string& v2_file);

}  // namespace dtrain::launch
