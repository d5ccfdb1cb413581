#pragma once

#include <cstdint>
#include <string>

#include "dtrain/files.h"

namespace dtrain::launch {

/// Finds evidence that a SIGKILL came from the kernel's out-of-memory killer.
class OomWatch {
 public:
  /// Only kills from now on count.
  OomWatch();

  /// Each kill that the cgroup has counted explains one death.
  bool explains(int pid);

 private:
  std::int64_t explained_;
  UniqueFd kernel_log_;  // usually only root may read it
  std::string kills_in_log_;
};

}  // namespace dtrain::launch
