#pragma once

#include "runtime/transfer/shelf.h"

// What a Peer asks of a TransferServer. Both ends first prove a key. What comes after that is
// neither encrypted nor authenticated.
namespace dtrain::runtime {

struct LeaveCopy {
  SnapshotId id;
  int attempt = 0;
  CheckpointInfo info;
  bool has_shared = false;
  std::map<std::string, std::uint64_t> bytes;  // by file
};
struct IndexPieces {
  SnapshotId id;
  std::vector<int> ranks;
  Selection selection = Selection::kOwn;
};
struct ExportPieces {
  IndexPieces pieces;
};
struct ReadBytes {
  SnapshotId id;
  std::string file;
  std::uint64_t position = 0;
  std::uint64_t count = 0;
};
struct ReadManifest {
  HeldCheckpoint checkpoint;
};
struct ReadCheckpoint {
  HeldCheckpoint checkpoint;
};
struct ReadMetrics {
  HeldState state;
};
struct ReadFile {
  std::string checkpoint;  ///< The name of its folder.
  std::string file;
  std::uint64_t position = 0;
  std::uint64_t count = 0;
};
/// The connection passes to the save with that ticket.
struct Deliver {
  std::int64_t ticket = 0;
  int ranks = 0;
};
using TransferRequest = std::variant<LeaveCopy, IndexPieces, ExportPieces, ReadBytes, ReadManifest,
                                     ReadCheckpoint, ReadMetrics, ReadFile, Deliver>;

inline constexpr std::size_t kMostBytesOfARead = 4 << 20;

struct Unreadable {
  std::string why;
  bool is_damage = false;
};

struct CopyWanted {
  std::uint64_t metrics_there = 0;
  std::vector<std::string> files;
};

struct MetricsEnd {
  std::uint64_t position = 0;
  std::string bytes;
};

inline int rank_of(const std::string& file) {
  const std::optional<FileName> name = FileName::parse(file);
  if (!name) throw wire::MalformedMessage();
  return name->rank;
}

}  // namespace dtrain::runtime
