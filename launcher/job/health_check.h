#pragma once

#include <atomic>

#include "launcher/http/health_server.h"
#include "launcher/job/local_node.h"

namespace dtrain::launch {

/// Serves the port that torchrun's variable names, if it is set. The launcher is healthy unless its
/// main loop has stood still for a minute, so a slow disk does not get it killed.
class HealthCheck {
 public:
  /// Throws InputError if the variable is no port.
  explicit HealthCheck(LocalNode& node);

 private:
  void note_life();

  std::atomic<Time> alive_at_;
  Alarm alarm_;
  std::optional<OnNetworkThread<http::HealthServer>> server_;
};

}  // namespace dtrain::launch
