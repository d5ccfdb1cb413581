#pragma once

#include <functional>

#include "dtrain/run_directory.h"

namespace dtrain::launch {

struct SendOptions {
  std::string tracker;
  /// From a launcher, which closes this descriptor when its job has ended. The wait for the tracker
  /// is then limited.
  int lifeline = -1;
  std::function<void(const std::string&)> say;
  bool sends_weights = false;
};

/// Sends a run to a tracker, through that tracker's SDK in a Python of its own. It follows a job
/// that is running to its end, and tries again meanwhile. Returns whether all was sent, and leaves
/// no process behind. Throws InputError.
bool send_run(const RunDirectory& run, const SendOptions& options);

}  // namespace dtrain::launch
