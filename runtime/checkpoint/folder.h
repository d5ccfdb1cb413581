#pragma once

#include <vector>

#include "dtrain/files.h"
#include "runtime/checkpoint/manifest.h"

namespace dtrain::runtime {

/// The manifest of the checkpoint in `path`, with every file seen to have its size. An older format
/// is brought to the current one. Throws DamagedCheckpoint, InputError for a newer format, and
/// std::system_error if it cannot be read.
Manifest open_checkpoint(const fs::path& path);

/// Tells apart the checkpoints that different machines may have at one path. Nothing if there is
/// none to be read.
std::optional<std::uint32_t> identify_checkpoint(const fs::path& path);

/// Within a checkpoint folder, the folder of what a program has saved after its loop.
inline constexpr const char* kAfterLoopName = "after-loop";

/// The folder that holds a training's checkpoints. The user may keep files there too, under any
/// name, and those are never touched. Its methods throw std::system_error.
class CheckpointFolder {
 public:
  struct Entry {
    std::int64_t step = 0;
    fs::path path;
  };

  explicit CheckpointFolder(fs::path root) : root_(std::move(root)) {}

  const fs::path& root() const { return root_; }
  fs::path path_of(std::int64_t step) const;

  /// The latest first. A folder that does not exist has none, but one that cannot be reached
  /// throws.
  std::vector<Entry> list() const;

  /// The latest, or what the program has saved after its loop if that is no older.
  std::optional<fs::path> latest_to_read() const;

  /// Makes a folder for the files of a new checkpoint, and removes any that earlier saves left. Its
  /// name is random, so a node that can see it shares this file system.
  fs::path begin(std::int64_t step) const;

  /// Turns that folder, whose files must be on the disk, into a checkpoint. However this ends, the
  /// checkpoint is either complete and on the disk, or not there. Returns what to tell the user.
  std::string publish(const fs::path& staging, const Manifest& manifest) const;

  /// Both of those around `fill`, which leaves nothing behind if it throws.
  void write(std::int64_t step, const std::function<Manifest(const fs::path& staging)>& fill) const;

  /// Removes every checkpoint but that of `step`.
  void keep_only(std::int64_t step) const;

  /// Points the link `best` at the best checkpoint up to `step`, and then removes all but that one
  /// and the last `keep`. If anything cannot be read, nothing is removed. Returns what to tell the
  /// user.
  std::string prune(std::int64_t step, std::int64_t keep) const;

  /// Renames a checkpoint to `*.damaged`, as far as that is possible.
  void set_aside(const fs::path& checkpoint) const;

 private:
  std::string link_best(const std::optional<Entry>& best) const;

  fs::path root_;
};

/// What a reader gets from a checkpoint folder, or from the last training of a run directory.
std::optional<fs::path> latest_checkpoint_in(const fs::path& place);

}  // namespace dtrain::runtime
