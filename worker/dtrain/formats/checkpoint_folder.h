#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "dtrain/files.h"

// Checkpoints on the disk, as docs/checkpoints.md describes them.
namespace dtrain {

/// How good the weights of a checkpoint are.
struct Score {
  std::string name;
  double value = 0;
  bool lower_is_better = false;
};

namespace formats {

inline constexpr int kCheckpointFormatVersion = 1;

struct Manifest {
  std::int64_t step = 0;
  int world_size = 1;
  double step_seconds = 0;  ///< What the steps up to here took.
  std::optional<Score> score;
  std::string config;

  /// Without the list of files.
  std::string to_json() const;
  static Manifest from_json(const std::string& text);
};

struct StoredCheckpoint {
  Manifest manifest;
  std::map<std::string, std::string> files;  ///< Name and content.
};

class CheckpointFolder {
 public:
  explicit CheckpointFolder(fs::path root) : root_(std::move(root)) {}

  fs::path path_of(std::int64_t step) const;

  /// Whenever this ends, the checkpoint is either complete and on the disk, or not there. Only then
  /// are all but the last `keep` and the best removed. Throws std::system_error.
  void write(const StoredCheckpoint& checkpoint, std::int64_t keep) const;

  /// The latest intact checkpoint after `step`. Damaged ones are reported to `warn` and set aside.
  /// Throws InputError for a newer format, or if there are only damaged ones and `step` is 0.
  std::optional<StoredCheckpoint> read_latest(
      std::int64_t after_step, const std::function<void(const std::string&)>& warn) const;

 private:
  /// The latest first.
  std::map<std::int64_t, fs::path, std::greater<>> list() const;
  void prune(const Manifest& latest, std::int64_t keep) const;

  fs::path root_;
};

}  // namespace formats
}  // namespace dtrain
