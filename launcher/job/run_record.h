#pragma once

#include <functional>
#include <optional>
#include <string>

#include "dtrain/json.h"
#include "dtrain/run_directory.h"
#include "launcher/plan/job.h"
#include "launcher/supervisor/actions.h"

namespace dtrain::launch {

/// Where the job's files would go. Touches nothing.
JobPaths preview_paths(const Job& job);

/// The paths on a node that uses the coordinator's run directory. It may or may not be the same
/// folder there. Throws InputError if it cannot be made.
JobPaths guest_paths(const Job& job, const fs::path& run_dir);

/// The number of a job's first attempt: 0, or the next of the run that it resumes.
int next_attempt(const LaunchOptions& options);

/// The launcher's files in the run directory. Once the job runs, failing to write them is
/// reported and does not stop it.
class RunRecord {
 public:
  /// Claims the directory and writes config.yaml. Throws InputError.
  RunRecord(const Job& job, std::function<void(const std::string&)> warn);

  const JobPaths& paths() const { return paths_; }

  bool is_in_temporary_folder() const { return is_in_temporary_folder_; }

  void append(const Record& record);
  void write_summary(const Verdict& verdict);
  void remove_if_temporary() const;

  /// A line that ends in the command which continues the run. Empty for a script or program.
  std::string how_to_resume() const;

 private:
  void write(const fs::path& file, std::string_view content) const;

  bool is_in_temporary_folder_;
  std::string resume_command_;
  RunDirectory directory_;
  JobPaths paths_;
  std::function<void(const std::string&)> warn_;
  JsonLines events_;
  fs::path own_error_file_;
  bool events_have_failed_ = false;
};

}  // namespace dtrain::launch
