#pragma once

#include <csignal>

#include "launcher/clock.h"

namespace dtrain::launch {

/// The signal that told a launcher to stop.
struct Interrupt {
  int signal = 0;
  Time at;

  /// Whether a `later` signal means that the user will not wait. `timeout` and some schedulers
  /// signal a process and then its group, so one that comes at once is no second Ctrl-C.
  bool is_escalated_by(int later, Time now) const {
    return (later == SIGINT || later == SIGQUIT) && now - at >= std::chrono::milliseconds(20);
  }
};

}  // namespace dtrain::launch
