#pragma once

#include <map>
#include <optional>
#include <stdexcept>
#include <string>

#include "dtrain/score.h"
#include "runtime/checkpoint/checksum.h"
#include "runtime/checkpoint/region.h"

// What a checkpoint holds and where, as docs/checkpoint-format.md describes it.
namespace dtrain::runtime {

inline constexpr int kCheckpointFormatVersion = 2;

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

struct StoredPiece {
  std::string file;
  std::uint64_t position = 0;  ///< Of its first byte in that file.
  Region region;
};

struct StoredTensor {
  TensorType type;
  std::vector<StoredPiece> pieces;
};

struct Manifest {
  int format_version = kCheckpointFormatVersion;
  CheckpointInfo info;
  std::map<std::string, FileChecksums> files;
  std::map<std::string, StoredTensor> tensors;

  /// Adds the files and pieces of `other`. Of a region that both have, ours stays. Throws
  /// std::runtime_error if they disagree about a tensor's type or shape.
  void merge(const Manifest& other);
};

/// The text of manifest.json, in the current format.
std::string write_manifest(const Manifest& manifest);

/// Reads any format; in format 1 the manifest names no tensors. Every piece is sure to lie within
/// its tensor and its file. Throws DamagedCheckpoint, or InputError for a newer format.
Manifest parse_manifest(std::string_view text);

/// Ends a manifest's text with the field that holds its checksum.
std::string with_checksum(std::string_view body);

}  // namespace dtrain::runtime
