#pragma once

#include <chrono>
#include <mutex>

#include "runtime/checkpoint/file_name.h"
#include "runtime/checkpoint/folder.h"

namespace dtrain::runtime {

/// Reads a frozen file through now and then, since a bad one would spoil every later checkpoint.
/// Any thread may use it.
class FrozenChecks {
 public:
  /// It takes the file's word if that has not been touched, and was written or read lately.
  bool is_sound(const fs::path& path, const StoredFile& expected);
  void note_written(const fs::path& path);

 private:
  using Clock = std::chrono::steady_clock;
  struct Check {
    fs::file_time_type changed;
    Clock::time_point next;
  };

  void note(const fs::path& path, Clock::duration reading);

  std::mutex mutex_;
  std::map<std::string, Check> checks_;  // by id
};

/// Where the nodes put the files of one save.
struct DraftPlace {
  std::string folder;  ///< Within the checkpoint folder.
  std::string marker;  ///< Its name is random, so a node that can see it shares the file system.
  std::string suffix;

  /// Throws std::invalid_argument unless `id` is that of a rank's file.
  std::string name_for(const std::string& id) const;
};

/// A checkpoint from its marker until its manifest arrives. If it ends before that, it leaves
/// nothing behind. No directory is renamed, and no file is written twice, so an earlier checkpoint
/// of the same step stays whole meanwhile. Its methods throw std::system_error.
class Draft {
 public:
  Draft(CheckpointFolder folder, std::int64_t step,
        std::shared_ptr<FrozenChecks> checks = std::make_shared<FrozenChecks>());
  ~Draft();
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  const DraftPlace& place() const { return place_; }
  const fs::path& path() const { return path_; }

  /// Takes a frozen file over from the latest checkpoint, if that has a sound one of this id. Any
  /// thread may call it.
  std::optional<StoredFile> reuse(const std::string& id);

  /// The files must be on the disk. However this ends, the checkpoint is either complete and on the
  /// disk, or not there. Returns what to tell the user.
  std::string commit(const Manifest& manifest);

 private:
  CheckpointFolder folder_;
  std::shared_ptr<FrozenChecks> checks_;
  fs::path path_;
  DraftPlace place_;
  bool needs_sweeping_ = true;

  std::mutex mutex_;
  std::optional<std::map<std::string, StoredFile>> earlier_;  // with paths from the root
  std::vector<std::string> reused_;
  std::string note_;
};

/// Writes a file that must not exist yet, so that it survives a power cut.
void write_new_file(const fs::path& path, const std::function<void(const ByteSink&)>& produce);

}  // namespace dtrain::runtime
