#pragma once

#include <vector>

#include "dtrain/files.h"
#include "runtime/checkpoint/manifest.h"

namespace dtrain::runtime {

/// The manifest of the checkpoint in `path`, with every file seen to have its size. An older format
/// is brought to the current one. Throws DamagedCheckpoint, InputError for a newer format, and
/// std::system_error if it cannot be read.
Manifest open_checkpoint(const fs::path& path);

/// The same without looking at the files.
Manifest read_manifest(const fs::path& checkpoint);

/// The files of that checkpoint, if it is of format 1, whose names follow no pattern.
std::vector<fs::path> files_of_format_1(const fs::path& checkpoint);

/// A folder with a file whose name begins so is ours, and may have files that nothing needs.
inline constexpr const char* kMarkerPrefix = "unfinished-";
/// A checkpoint with this file in its folder is passed over.
inline constexpr const char* kDamagedName = "damaged";
/// One with this file is never pruned.
inline constexpr const char* kKeptName = "kept";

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

  /// By the score that the latest has.
  std::optional<Entry> best() const;

  /// Where a save of that step goes, and what to tell the user if that is not the usual place.
  std::pair<fs::path, std::string> place_for(std::int64_t step) const;

  /// In each folder that has our marker, removes the files that no manifest names.
  void sweep() const;

  /// Removes every checkpoint but that of `step`.
  void keep_only(std::int64_t step) const;

  /// Points the link `best` at the best checkpoint up to `step`, and then removes all but that one
  /// and those to `keep`. If anything cannot be read, nothing is removed. Returns what to tell the
  /// user.
  std::string prune(std::int64_t step, Retention keep) const;

  /// Marks a checkpoint as damaged, as far as that is possible.
  void set_aside(const fs::path& checkpoint) const;

 private:
  std::string link_best(const std::optional<Entry>& best) const;

  fs::path root_;
};

/// What a reader gets from a checkpoint folder, or from the last training of a run directory.
std::optional<fs::path> latest_checkpoint_in(const fs::path& place);

}  // namespace dtrain::runtime
