#pragma once

#include <functional>
#include <optional>
#include <string>

#include "launcher/process/message_socket.h"
#include "runtime/ipc/addresses.h"
#include "runtime/ipc/handshake.h"

namespace dtrain::launch {

/// An authenticated connection between a coordinator and an agent.
/// Nothing is sent or believed before the handshake. A callback may destroy the link.
class Link {
 public:
  using Side = runtime::Handshake::Side;

  struct Closure {
    std::string reason;
    bool is_final = false;  ///< The ends disagree, so connecting again would not help.
  };

  struct Callbacks {
    std::function<void()> on_ready;
    std::function<void(std::string_view)> on_message;
    std::function<void(const Closure&)> on_closed;
  };

  /// An agent sends protocol::kMagic first. The coordinator has already read that from `socket`.
  Link(asio::io_context& io, UniqueFd socket, Side side, std::string secret, Callbacks callbacks);

  void send(const std::string& message) {
    if (socket_ && handshake_.is_greeted()) socket_->write(wire::frame(handshake_.sign(message)));
  }

  const SocketEnds& ends() const { return ends_; }

 private:
  void receive(std::string_view frame);
  void accept_greeting(std::string_view frame);
  void close(const Closure& closure);

  Side side_;
  runtime::Handshake handshake_;
  Callbacks callbacks_;
  SocketEnds ends_;
  std::optional<MessageSocket> socket_;
  Alarm handshake_alarm_;
  bool is_ready_ = false;
};

}  // namespace dtrain::launch
