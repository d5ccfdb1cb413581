#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>

#include "launcher/network/link.h"
#include "runtime/ipc/background.h"

namespace dtrain::launch {

struct DialOptions {
  std::vector<std::string> hosts;  ///< Ways to reach the coordinator, the likeliest first.
  std::uint16_t port = 0;
  std::string secret;
  std::string source_address;  ///< Empty to let the route decide.
  /// For how long to keep trying, as the coordinator may start later. Zero tries each host once.
  Duration patience{};
};

/// An agent's connection to its coordinator: finds it, and then is a Link to it.
class Dialer {
 public:
  struct Callbacks {
    std::function<void(const std::string& why)> on_waiting;
    std::function<void()> on_ready;
    std::function<void(std::string_view)> on_message;
    std::function<void(const Link::Closure&)> on_closed;  ///< Also if it never got through.
  };

  Dialer(asio::io_context& io, DialOptions options, Callbacks callbacks);

  /// Only once it is ready.
  Link& link() { return *link_; }

 private:
  void begin_round();
  void try_next();
  void on_connected(const boost::system::error_code& error);
  void on_link_closed(const Link::Closure& closure);

  asio::io_context& io_;
  DialOptions options_;
  Callbacks callbacks_;
  Time deadline_;
  Time tell_at_;
  Duration pause_ = std::chrono::milliseconds(10);
  std::deque<std::string> untried_;
  std::string problem_;
  runtime::Background background_{[this](auto action) { asio::post(io_, std::move(action)); }};
  asio::ip::tcp::socket socket_;
  Alarm alarm_;
  std::unique_ptr<Link> link_;
  bool is_ready_ = false;
  Lifetime lifetime_;
};

}  // namespace dtrain::launch
