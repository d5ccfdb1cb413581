#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "runtime/snapshot/messages.h"

// What the supervisor and the nodes say to each other about copies of the state. A checkpoint
// folder is known here only by its key, from which each node derives any path by itself.
namespace dtrain::runtime {

/// Where a node serves what it holds.
struct CopyEndpoint {
  std::string host;
  std::uint16_t port = 0;

  bool operator==(const CopyEndpoint&) const = default;
};

/// One node's part of a snapshot, on that node or as a copy on another.
struct HeldPart {
  SnapshotId id;
  int attempt = 0;
  std::int64_t step = 0;
  int world_size = 0;
  std::vector<int> ranks;
  bool has_shared = false;  ///< It includes the state that all nodes held alike.
  double age_seconds = 0;
};

struct HeldCheckpoint {
  std::string folder;
  std::int64_t step = 0;
};

using HeldState = std::variant<SnapshotId, HeldCheckpoint>;

/// Where the ranks of an attempt on other nodes find one folder's state.
struct Recovery {
  struct Source {
    CopyEndpoint node;
    std::vector<int> ranks;
    bool has_shared = false;
  };

  /// Every rank is in exactly one source, and at least one source has the shared state.
  struct Snapshot {
    SnapshotId id;
    std::int64_t step = 0;
    std::vector<Source> sources;
  };

  struct Checkpoint {
    CopyEndpoint node;
    std::int64_t step = 0;
    /// Otherwise it is only for a folder that is empty: between jobs, the user may have removed
    /// checkpoints on purpose.
    bool replaces_older = false;
  };

  std::string folder;
  std::optional<Snapshot> snapshot;
  std::optional<Checkpoint> checkpoint;
};

/// Asks for Holdings. The node keeps what it lists until it is told otherwise.
struct ListHoldings {
  std::int64_t ticket = 0;
};

/// Keeps this node's part of the committed snapshot, and sends a copy to another node.
struct CopySnapshot {
  std::int64_t ticket = 0;
  SnapshotId id;
  CopyEndpoint to;
  bool with_shared = false;  ///< The other node has no part of its own.
  /// Set to pass on the part with that rank which this node has listed, be it a copy itself.
  std::optional<int> rank;
};

/// Fetches a checkpoint from its home, unless this node sees the same folder.
struct CopyCheckpoint {
  std::int64_t ticket = 0;
  HeldCheckpoint checkpoint;
  CopyEndpoint from;
};

/// Writes a snapshot of which a node is lost as a checkpoint.
struct SaveFromCopies {
  std::int64_t ticket = 0;
  Recovery::Snapshot snapshot;
};

/// Every part of the snapshot is on two nodes, so the folder's earlier snapshots can go.
struct DropOlderCopies {
  SnapshotId id;

  /// A later copy comes straight from its node, and may have arrived before this command.
  bool covers(const SnapshotId& other) const {
    return other.folder() == id.folder() && (other.series != id.series || other.number < id.number);
  }
};

struct DropCopy {
  SnapshotId id;
};

using CopyCommand = std::variant<ListHoldings, CopySnapshot, CopyCheckpoint, SaveFromCopies,
                                 DropOlderCopies, DropCopy>;

struct Holdings {
  std::int64_t ticket = 0;
  CopyEndpoint endpoint;  ///< Without a port if the node cannot listen.
  std::vector<HeldPart> parts;
  std::vector<HeldCheckpoint> checkpoints;
  std::vector<std::string> closed_folders;  ///< The ranks have let their snapshots go.
};

/// Answers CopySnapshot, CopyCheckpoint and SaveFromCopies.
struct CopyEnded {
  std::int64_t ticket = 0;
  std::string problem;
  double rest_seconds = 0;  ///< After which the next copy is within this node's budget.
  std::string folder;       ///< That it has saved in, as in SaveEnded.
};

using CopyReport = std::variant<Holdings, CopyEnded>;

}  // namespace dtrain::runtime
