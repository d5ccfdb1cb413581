#pragma once

#include <map>
#include <optional>
#include <stdexcept>
#include <string>

#include "dtrain/score.h"
#include "runtime/checkpoint/checksum.h"
#include "runtime/checkpoint/region.h"

// What a checkpoint holds and where, as docs/reference/checkpoint-format.md describes it.
namespace dtrain::runtime {

inline constexpr int kCheckpointFormatVersion = 3;

/// A checkpoint's bytes are not those that were written. A failure to read them is not this, but a
/// std::system_error, since the checkpoint may be intact.
class DamagedCheckpoint : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct CheckpointInfo {
  std::int64_t step = 0;
  int world_size = 1;
  double step_seconds = 0;  ///< The time that the steps up to here took.
  std::optional<Score> score;
  std::string config;
};

/// Which checkpoints stay, beside the best.
struct Retention {
  std::int64_t latest = 1;
  std::int64_t every = 0;  ///< The first at or after each multiple of so many steps stays for good.
};

struct Piece {
  std::string name;
  TensorType type;
  Region region;
  /// Another node holds the same bytes and writes them to the disk. Ours serve only a restart.
  bool is_spare = false;
  /// It is a part of a tensor that every node holds whole, each cut in its own way.
  bool is_shared = false;

  bool operator==(const Piece&) const = default;
};

struct PlacedPiece {
  Piece piece;
  std::uint64_t position = 0;  ///< Of its first byte in its file.
};

struct StoredFile {
  std::string path;  ///< From the checkpoint's folder.
  std::uint64_t bytes = 0;
  std::uint32_t crc32 = 0;
  /// The file ends with a checksum for each block of what comes before. A file in memory has none.
  std::uint64_t block_bytes = 0;
  std::uint64_t checksums_at = 0;
  std::uint32_t checksums_crc32 = 0;
};

/// What it takes to read from one file.
struct FileIndex {
  FileChecksums checksums;
  std::vector<PlacedPiece> pieces;
};

/// Tensors of one type that some files hold the same parts of. Sharding makes few such groups,
/// however many ranks there are.
struct TensorGroup {
  TensorType type;
  std::vector<std::string> names;

  auto operator<=>(const TensorGroup&) const = default;
};

struct Placement {
  std::string file;
  Region region;
};

struct Manifest {
  int format_version = kCheckpointFormatVersion;
  CheckpointInfo info;
  std::map<std::string, StoredFile> files;  ///< By `FileName::id`.
  std::map<TensorGroup, std::vector<Placement>> groups;
  /// Formats 1 and 2 have these in the manifest. Later files have their own.
  std::map<std::string, FileIndex> indexes;

  /// A whole tensor under `ranks/<the file's rank>/` gets no group, since its name says where it
  /// is.
  void add(const std::string& id, const StoredFile& file, const std::vector<PlacedPiece>& pieces);
  void merge(Manifest other);
};

/// The rank in a name such as "ranks/3/model/mean", if it has one.
std::optional<int> rank_in_name(std::string_view name);

/// The text of manifest.json. Throws std::runtime_error if groups disagree about a tensor's type.
std::string write_manifest(const Manifest& manifest);

/// Reads any format; in format 1 the manifest names no tensors. Every region is sure to lie within
/// its tensor. Throws DamagedCheckpoint, or InputError for a newer format.
Manifest parse_manifest(std::string_view text);

/// Ends a manifest's text with the field that holds its checksum.
std::string with_checksum(std::string_view body);

}  // namespace dtrain::runtime
