#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <variant>

// What a node's snapshot store and the job's supervisor say to each other.
namespace dtrain::runtime {

/// A last checkpoint that fails is tried again for this long, with pauses of at most the second.
inline constexpr std::chrono::seconds kTimeToSaveAgain(20);
inline constexpr std::chrono::milliseconds kBetweenSaves(2000);

struct SnapshotId {
  std::string series;       ///< Stands for one checkpoint folder, on all nodes.
  std::int64_t number = 0;  ///< Greater than that of any earlier snapshot of the series.

  bool operator==(const SnapshotId&) const = default;

  /// The key of the checkpoint folder, which unlike the series outlasts a change of nodes.
  std::string folder() const { return series.substr(0, series.find('-')); }
};

/// All of this node's ranks have copied their part.
struct SnapshotReady {
  int attempt = 0;
  SnapshotId id;
  std::int64_t step = 0;
  int ranks = 0;       ///< On this node.
  int world_size = 0;  ///< On all nodes.
  bool is_for_disk = false;
  /// The job cannot spare the memory to keep it once it is on the disk, or to copy it.
  bool is_transient = false;
};

/// Every node has it, so a restart goes on from it, and earlier ones are no longer needed.
struct CommitSnapshot {
  SnapshotId id;
};

/// Writes a committed snapshot as a checkpoint.
struct SaveSnapshot {
  SnapshotId id;
  std::int64_t ticket = 0;  ///< Names this save, and is greater than that of any earlier one.
};

/// A rank asks for a snapshot to be saved that was not meant for the disk, or did not get there.
struct SaveWanted {
  SnapshotId id;
};

/// A node that the save needs has failed.
struct AbandonSave {
  std::int64_t ticket = 0;
};

/// Each node answers each SaveSnapshot with one of these.
struct SaveEnded {
  std::int64_t ticket = 0;
  bool is_saved = false;
  std::string warning;
  std::string folder;  ///< Set by the node that has the checkpoint, if it is in the run directory.
  bool is_home = false;
};

using SnapshotCommand = std::variant<CommitSnapshot, SaveSnapshot, AbandonSave>;
using SnapshotReport = std::variant<SnapshotReady, SaveEnded, SaveWanted>;

/// The ranks have agreed on whether they can go on from what they found.
struct RestoreEnded {
  int attempt = 0;
  bool is_accepted = false;
};

/// The latest checkpoint that a run is known to have saved in one of its folders.
struct KnownCheckpoint {
  std::int64_t step = 0;
  std::string host;
};

}  // namespace dtrain::runtime
