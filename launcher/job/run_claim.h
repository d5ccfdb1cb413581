#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dtrain/run_directory.h"
#include "launcher/plan/job.h"
#include "launcher/supervisor/messages.h"

// Whether a job may use a run directory, and what it finds there. The checks change no file.
namespace dtrain::launch {

/// What earlier jobs have left in a run directory. All of it is empty for a new run.
struct EarlierJobs {
  bool exist = false;
  int next_attempt = 0;
  KnownCheckpoints checkpoints;

  // This is what it takes to undo a job that turns out not to fit the run.
  std::optional<std::uintmax_t> events_bytes;
  fs::file_time_type events_time;
  std::map<fs::path, std::string> replaceable_files;
};

struct RunClaim {
  RunDirectory directory;
  EarlierJobs earlier;
  std::vector<std::string> notes;  ///< To tell the user.
};

/// Whether the job has no run directory, and so gets a temporary folder.
bool needs_temporary_folder(const Job& job);
/// The name of such a folder, as mkdtemp takes it.
fs::path temporary_pattern(const Job& job);

/// Takes the directory for as long as the result lives. Throws InputError.
RunClaim claim_run(const Job& job);

/// The id of the run in the job's directory, if that run has no verdict and no launcher. Its other
/// nodes may then be waiting for a coordinator.
std::optional<std::string> find_orphaned_run(const Job& job);

/// Whether `root` has the run with that id, and no launcher.
bool holds_idle_run(const fs::path& root, const std::string& id);

/// Takes the directory of a job that is under way. Throws InputError.
RunClaim claim_to_take_over(const fs::path& root);

/// Throws InputError unless what this host has at the path of the coordinator's run directory
/// belongs to that run, and can be resumed. With `may_adopt`, the first host's run is accepted.
/// Returns what to tell the user, if anything.
std::optional<std::string> check_hosts_directory(const RunReference& run,
                                                 const JobRequest& request);

/// Makes that directory, and marks it as that run's. Throws InputError.
void mark_hosts_directory(const RunReference& run);

}  // namespace dtrain::launch
