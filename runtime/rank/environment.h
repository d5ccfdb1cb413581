#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace dtrain {

using Environment = std::map<std::string, std::string>;

/// This process's variables.
Environment current_environment();

/// The value of `name`; empty if it is not set.
std::string value_of(const Environment& environment, const std::string& name);

/// Variables that dtrain sets beyond torchrun's.
/// Has a Python Checkpointer watch its steps. python/dtrain/replay/course.py reads it.
inline constexpr const char* kReplayVariable = "DTRAIN_REPLAY";
inline constexpr const char* kRunDirVariable = "DTRAIN_RUN_DIR";
inline constexpr const char* kNoSnapshotsVariable = "DTRAIN_NO_SNAPSHOTS";

/// A rank's place in its job: the part of torchrun's contract that the launcher writes and the
/// worker reads. The defaults describe a process that was started alone.
struct RankEnvironment {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  int local_world_size = 1;
  int node_rank = 0;
  int node_count = 1;
  int attempt = 0;
  std::string master_addr;
  std::uint16_t master_port = 0;
  bool launcher_hosts_store = false;  ///< Otherwise rank 0 does.

  /// Throws InputError if the variables are incomplete or contradict each other.
  static RankEnvironment from(const Environment& environment);

  Environment to_variables() const;

  bool operator==(const RankEnvironment&) const = default;
};

}  // namespace dtrain
