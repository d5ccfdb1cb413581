#pragma once

#include <functional>
#include <thread>

#include "runtime/connection.h"

namespace dtrain::runtime {

struct ListeningAddress {
  std::string own;   ///< Empty for all.
  std::string host;  ///< What the other nodes call it.
};

/// A TCP socket on a free port. An empty `address` means all. Throws std::system_error.
UniqueFd listen_on(const std::string& address);
std::uint16_t port_of(const UniqueFd& socket);

/// Listens on a free TCP port, and serves each connection on a thread of its own.
class Listener {
 public:
  /// The threads may outlive the listener, so `serve` must own all that it uses. An exception from
  /// it ends the connection. An empty `address` means all. Throws std::system_error.
  Listener(const std::string& address, std::function<void(Connection)> serve);
  ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  std::uint16_t port() const { return port_of(socket_); }

 private:
  UniqueFd socket_;
  std::jthread acceptor_;
};

}  // namespace dtrain::runtime
