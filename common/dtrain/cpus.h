#pragma once

#include <vector>

namespace dtrain {

/// The CPUs that a process, or by default this thread, may run on, in order. There are none for
/// another process that cannot be asked about.
std::vector<int> allowed_cpus(int process = 0);

/// Limits this thread, and what it starts, to `cpus`. Does not allocate.
void bind_to_cpus(const std::vector<int>& cpus);

}  // namespace dtrain
