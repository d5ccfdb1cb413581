#pragma once

#include <functional>

#include "launcher/event_loop.h"
#include "runtime/ipc/acceptor.h"

namespace dtrain::launch::http {

/// Answers any HTTP request, on all of the machine's addresses, with 200 or 503.
class HealthServer {
 public:
  /// Throws std::system_error.
  HealthServer(asio::io_context& io, std::uint16_t port, std::function<bool()> is_healthy);

 private:
  runtime::Acceptor acceptor_;
};

}  // namespace dtrain::launch::http
