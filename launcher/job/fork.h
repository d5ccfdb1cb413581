#pragma once

#include <string>

#include "dtrain/run_directory.h"
#include "launcher/mirror/source.h"

namespace dtrain::launch {

/// What a new run takes over from the checkpoint that `--fork-from` names.
class Fork {
 public:
  /// Touches nothing of the parent. Throws InputError.
  explicit Fork(const std::string& parent_at_step);

  std::int64_t step() const { return step_; }
  /// Of the checkpoint, relative to the new run.
  const fs::path& folder() const { return trainings_.back().second; }
  /// The built-in worker's, and else empty.
  const std::string& config() const { return config_; }

  /// Throws std::system_error.
  void copy_into(const RunDirectory& run) const;

 private:
  std::string parent_;
  Source source_;
  std::int64_t step_ = 0;
  std::string config_;
  /// The parent's up to that of the checkpoint, each with its folder's name in the new run.
  std::vector<std::pair<RunDirectory::Training, fs::path>> trainings_;
  bool is_listed_ = true;
};

}  // namespace dtrain::launch
