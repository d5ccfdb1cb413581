#pragma once

#include "launcher/plan/job.h"
#include "launcher/plan/python_source.h"

namespace dtrain::launch {

/// The job's script or module, together with what that imports from its own folder or PYTHONPATH.
/// Installed packages are not read. It is empty for any other target.
PythonSource read_own_code(const Job& job, const Environment& environment);

}  // namespace dtrain::launch
