#pragma once

#include <vector>

#include "dtrain/files.h"

namespace dtrain::launch {

/// `folder` if it is a run, and else the runs directly within it, with any folder there that cannot
/// be read and so may be one. Throws std::system_error.
std::vector<fs::path> runs_in(const fs::path& folder);

/// This user's temporary run directories, in $TMPDIR and /tmp.
std::vector<fs::path> temporary_runs();

/// The run directories of this user's jobs that are running on this machine.
std::vector<fs::path> running_runs();

}  // namespace dtrain::launch
