#pragma once

#include <functional>

namespace dtrain {

/// Returns what `body` does. If that throws, this prints one line, tells the launcher the cause and
/// whether a restart could help, and ends the process: with 2 for an InputError, and else with 1.
int run_as_rank(const std::function<int()>& body);

/// Flushes the output and ends the process, without destructors or `atexit` handlers.
[[noreturn]] void exit_at_once(int status);

/// Every step frees and allocates the same large tensors. Left to itself, glibc hands them back to
/// the kernel each time, and half of a convnet's step goes to page faults.
void keep_freed_memory();

}  // namespace dtrain
