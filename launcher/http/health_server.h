#pragma once

#include <functional>

#include <boost/asio/ip/tcp.hpp>

#include "launcher/event_loop.h"

namespace dtrain::launch::http {

/// Answers any HTTP request, on all of the machine's addresses, with 200 or 503.
class HealthServer {
 public:
  /// Throws boost::system::system_error.
  HealthServer(asio::io_context& io, std::uint16_t port, std::function<bool()> is_healthy);

 private:
  void accept();

  asio::ip::tcp::acceptor acceptor_;
  std::function<bool()> is_healthy_;
  Alarm retry_;
  Lifetime lifetime_;
};

}  // namespace dtrain::launch::http
