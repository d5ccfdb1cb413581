#include "launcher/network/link.h"

#include "launcher/network/protocol.h"
#include "runtime/ipc/wire.h"

namespace dtrain::launch {

Link::Link(asio::io_context& io, UniqueFd socket, Side side, std::string secret,
           Callbacks callbacks)
    : side_(side),
      handshake_(side, std::move(secret)),
      callbacks_(std::move(callbacks)),
      ends_(ends_of(socket.get())),
      handshake_alarm_(io) {
  if (side_ == Side::kClient) send_all(socket.get(), {&protocol::kMagic, 1});
  socket_.emplace(
      io, std::move(socket),
      Receiver{[this](const Inbox::Message& frame) { receive(frame.bytes); }}, [this] {
        close({is_ready_ ? "the connection closed" : "it does not speak dtrain's protocol"});
      });
  socket_->limit_messages_to(runtime::Handshake::kMostBytes);
  handshake_alarm_.set_in(runtime::Handshake::kTime,
                          [this] { close({"it did not answer in dtrain's protocol"}); });
  if (side_ == Side::kServer) socket_->write(wire::frame(handshake_.greeting()));
}

void Link::receive(std::string_view frame) {
  if (!handshake_.is_greeted()) return accept_greeting(frame);
  const auto message = handshake_.verify(frame);
  if (!message) {
    return close({is_ready_ ? "a message was altered on its way"
                            : "the secrets differ; give every node the same "
                              "~/.config/dtrain/secret, DTRAIN_SECRET or --secret-file, or on a "
                              "trusted network give all of them --no-secret",
                  /*is_final=*/true});
  }
  if (std::exchange(is_ready_, true)) return std::function(callbacks_.on_message)(*message);
  handshake_alarm_.cancel();
  socket_->limit_messages_to(MessageSocket::kMaxMessageBytes);
  std::function(callbacks_.on_ready)();
}

void Link::accept_greeting(std::string_view frame) {
  // Both ends are to learn what is wrong, so each speaks before it judges.
  if (side_ == Side::kClient) socket_->write(wire::frame(handshake_.greeting()));
  try {
    handshake_.on_greeting(frame);
  } catch (const ConnectionError& error) {
    return close({error.what(), /*is_final=*/true});
  }
  send("");
}

void Link::close(const Closure& closure) {
  const auto on_closed = callbacks_.on_closed;
  handshake_alarm_.cancel();
  socket_.reset();
  on_closed(closure);
}

}  // namespace dtrain::launch
