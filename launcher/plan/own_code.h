#pragma once

#include "launcher/plan/job.h"
#include "launcher/plan/python_source.h"

namespace dtrain::launch {

using IsEnough = std::function<bool(const PythonSource&)>;

/// The job's script or module, together with what that imports from its own folder or PYTHONPATH.
/// Installed packages are not read. It is empty for any other target. Files are read until
/// `is_enough` says so.
PythonSource read_own_code(const Job& job, const Environment& environment,
                           const IsEnough& is_enough);

}  // namespace dtrain::launch
