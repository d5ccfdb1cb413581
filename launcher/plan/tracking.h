#pragma once

#include "launcher/plan/job.h"

// The variables that come with --track.
namespace dtrain::launch {

/// Names the Python that has the tracker's SDK, if that is not the ranks'.
inline constexpr const char* kTrackerPythonVariable = "DTRAIN_TRACK_PYTHON";

/// Whether the SDK of the job's tracker reads this variable.
bool is_trackers_variable(const LaunchOptions& options, const std::string& name);

/// What leads a script that uses the tracker itself to the job's one run there.
Environment tracking_defaults(const Job& job);

/// For the process that sends the run.
Environment tracker_environment(const Job& job);

/// What a user is told when a run has not been sent whole.
std::string advice_to_send_the_rest(const fs::path& run_dir, const std::string& tracker,
                                    bool sends_weights);

}  // namespace dtrain::launch
