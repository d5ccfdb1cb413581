#pragma once

#include <functional>
#include <optional>
#include <string>

#include "launcher/network/addresses.h"
#include "launcher/network/authenticator.h"
#include "launcher/process/message_socket.h"

namespace dtrain::launch {

/// An authenticated connection between a coordinator and an agent.
///
/// The ends exchange their versions and nonces, and each then proves the secret with an empty
/// tagged message. Nothing else is sent or believed before that. A callback may destroy the link.
class Link {
 public:
  enum class Side { kCoordinator, kAgent };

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
    if (socket_ && outgoing_) socket_->send(outgoing_->sign(message));
  }

  const SocketEnds& ends() const { return ends_; }

 private:
  void greet();
  void receive(std::string_view frame);
  void accept_greeting(std::string_view frame);
  void close(const Closure& closure);

  Side side_;
  std::string secret_;
  std::string nonce_;
  Callbacks callbacks_;
  SocketEnds ends_;
  std::optional<MessageSocket> socket_;
  std::optional<Authenticator> outgoing_;
  std::optional<Authenticator> incoming_;
  Alarm handshake_alarm_;
  bool is_ready_ = false;
};

}  // namespace dtrain::launch
