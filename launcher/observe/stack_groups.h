#pragma once

#include <string>

#include "launcher/observe/control.h"

namespace dtrain::launch {

/// The text of `dtrain stacks`: ranks that are at the same place together, the rarest place first.
/// Those of the job's `ranks` that are not in the survey are named too.
std::string describe_stacks(const Survey& survey, const std::vector<int>& ranks,
                            bool with_all_threads);

}  // namespace dtrain::launch
