#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/checkpoint/rank_file.h"
#include "runtime/transfer/messages.h"

namespace dtrain::runtime {

/// `folder` relative to the run directory, or empty if it is outside.
std::string within_run(const fs::path& folder, const fs::path& run_dir);

/// Names a checkpoint folder alike on all nodes, wherever their run directories are.
std::string key_of_folder(const fs::path& folder, const fs::path& run_dir);

/// A text that grows. Its copies share all but their ends, so none costs more as a run goes on.
class SharedText {
 public:
  std::uint64_t size() const { return size_; }
  std::string from(std::uint64_t position) const;
  void replace_from(std::uint64_t position, std::string_view end);

 private:
  static constexpr std::uint64_t kBlockBytes = 256 << 10;

  std::vector<std::shared_ptr<const std::string>> blocks_;
  std::uint64_t size_ = 0;
};

/// One node's part of a snapshot.
struct SnapshotPart {
  SnapshotId id;
  int attempt = 0;
  CheckpointInfo info;
  std::map<int, MemoryFiles> files;  ///< By rank.
  bool has_shared = true;
  bool is_own = true;
  std::chrono::steady_clock::time_point taken_at;
  /// A copy of rank 0's part has the metrics up to its step, so that the two cannot part.
  std::optional<SharedText> metrics;
};

/// All that a node can hand to others: parts of snapshots, checkpoints and metrics. Any thread may
/// use it. Only the methods that say so touch the disk, and they throw std::system_error.
class Shelf {
 public:
  void move_to(const fs::path& run_dir);

  /// This node's ranks use that folder. Only its home takes what is in it for the job's own.
  void note_folder(const std::string& key, const fs::path& folder, bool is_home);

  /// The metrics of the training in `folder` are in another folder than is usual.
  void note_metrics(const fs::path& folder, const fs::path& metrics);
  fs::path metrics_of(const fs::path& folder) const;

  /// A part stays in place of a later one with the same id and ranks, unless that has more.
  void put(SnapshotPart part);
  std::optional<SnapshotPart> find(const SnapshotId& id, int rank) const;
  /// Returns the ids of those that were this node's own.
  std::vector<SnapshotId> remove_if(const std::function<bool(const SnapshotId&)>& matches);
  std::vector<HeldPart> list_parts() const;

  /// The copy of a frozen file that an earlier part has brought, or null.
  std::shared_ptr<MemoryFile> find_frozen(const SnapshotPart& part, const std::string& id) const;

  /// Memory for a copy of a rank's file. Filling used memory is several times faster.
  std::shared_ptr<MemoryFile> take_memory(const std::string& id);

  /// Where this node keeps copies of the folder's checkpoints. Throws std::invalid_argument unless
  /// `key` is a key, so that no peer can choose a path.
  fs::path copies_folder(const std::string& key) const;
  /// Where a checkpoint that is made here belongs.
  fs::path own_folder(const std::string& key) const;
  /// The folder that this node's ranks use, which may be the same as its home's.
  std::optional<fs::path> ranks_folder(const std::string& key) const;
  fs::path run_dir() const;

  /// These two read the disk.
  std::vector<HeldCheckpoint> list_checkpoints() const;
  std::optional<fs::path> find_checkpoint(const HeldCheckpoint& checkpoint) const;

  /// What earlier copies have brought of the metrics of this part's attempt.
  SharedText find_metrics(const SnapshotPart& part) const;
  /// The metrics that belong with that state, from `position` on. Both may read the disk.
  std::string read_metrics(const SnapshotPart& part, std::uint64_t position) const;
  std::string read_metrics(const fs::path& checkpoint) const;
  /// The file for the metrics of the checkpoints in that folder.
  fs::path metrics_beside(const fs::path& folder) const;

 private:
  struct Folder {
    fs::path path;
    bool is_trusted = false;
  };

  std::vector<fs::path> folders_of(const std::string& key) const;

  mutable std::mutex mutex_;
  fs::path run_dir_;
  std::map<std::string, Folder> folders_;
  std::map<fs::path, fs::path> metrics_folders_;
  std::vector<SnapshotPart> parts_;
  MemoryFiles used_memory_;
};

}  // namespace dtrain::runtime
