#pragma once

#include <sys/types.h>

#include <csignal>
#include <span>
#include <string>
#include <vector>

#include "dtrain/files.h"
#include "runtime/rank/environment.h"

namespace dtrain::launch {

struct SpawnRequest {
  std::vector<std::string> command;  ///< Its program is found as a shell would find it.
  Environment environment;
  std::span<const UniqueFd> descriptors;  ///< Become its 0, 1, 2, ...; it inherits no others.
  std::vector<int> cpus;                  ///< Empty for any.
  std::vector<int> ignored_signals;       ///< All others get their default handling.
};

/// Starts a child and returns its pid for the caller to reap. The child leads a new session, and is
/// killed if the caller dies. Throws std::system_error.
pid_t spawn(const SpawnRequest& request);

/// For the first process of a container, which inherits every orphan and gets no signal that it has
/// no handler for. It forks and returns in the child. The parent stays to reap orphans and to pass
/// signals on, and ends with the child's status. Call it before any thread is started.
void leave_an_init_process();

/// Closes the descriptors from `first` to `last`. Does not allocate.
void close_descriptors(int first, int last);

}  // namespace dtrain::launch
