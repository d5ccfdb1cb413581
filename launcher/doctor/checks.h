#pragma once

#include <string>
#include <vector>

#include "launcher/plan/machine.h"

namespace dtrain::launch {

struct Finding {
  std::string level;  ///< "ok", "warning" or "problem".
  std::string text;
  std::string remedy;
};

/// Devices, limits, shared memory, the disk and the network, as this process finds them.
std::vector<Finding> check_machine(const Machine& machine);

}  // namespace dtrain::launch
