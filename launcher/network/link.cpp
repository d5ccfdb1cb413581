#include "launcher/network/link.h"

#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "launcher/network/protocol.h"
#include "runtime/descriptor_passing.h"
#include "runtime/wire.h"

namespace dtrain::launch {
namespace {

/// This must keep its layout in every version.
struct Greeting {
  int version = protocol::kVersion;
  std::string nonce;
};

constexpr std::size_t kStrangersMessageBytes = 256;
constexpr Duration kHandshakeTime = std::chrono::seconds(10);

}  // namespace

Link::Link(asio::io_context& io, UniqueFd socket, Side side, std::string secret,
           Callbacks callbacks)
    : side_(side),
      secret_(std::move(secret)),
      nonce_(random_id() + random_id()),
      callbacks_(std::move(callbacks)),
      ends_(ends_of(socket.get())),
      handshake_alarm_(io) {
  if (side_ == Side::kAgent) send_with_descriptors(socket.get(), {&protocol::kMagic, 1}, {});
  socket_.emplace(
      io, std::move(socket),
      [this](std::string_view frame, const std::vector<UniqueFd>&) { receive(frame); },
      [this] {
        close({is_ready_ ? "the connection closed" : "it does not speak dtrain's protocol"});
      });
  socket_->limit_messages_to(kStrangersMessageBytes);
  handshake_alarm_.set_in(kHandshakeTime,
                          [this] { close({"it did not answer in dtrain's protocol"}); });
  if (side_ == Side::kCoordinator) greet();
}

void Link::greet() { socket_->send(wire::encode(Greeting{.nonce = nonce_})); }

void Link::receive(std::string_view frame) {
  if (!incoming_) return accept_greeting(frame);
  const auto message = incoming_->verify(frame);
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
  const auto theirs = wire::decode<Greeting>(frame);
  if (side_ == Side::kAgent) greet();
  if (theirs.version != protocol::kVersion) {
    return close({strf("its dtrain speaks protocol version {} and this one {}; install the same "
                       "release everywhere",
                       theirs.version, protocol::kVersion),
                  /*is_final=*/true});
  }
  const bool is_agent = side_ == Side::kAgent;
  const auto context = [&](bool to_agent) {
    return wire::encode(std::vector<std::string>{to_agent ? "to agent" : "to coordinator",
                                                 is_agent ? nonce_ : theirs.nonce,
                                                 is_agent ? theirs.nonce : nonce_});
  };
  incoming_.emplace(secret_, context(is_agent));
  outgoing_.emplace(secret_, context(!is_agent));
  send("");
}

void Link::close(const Closure& closure) {
  const auto on_closed = callbacks_.on_closed;
  handshake_alarm_.cancel();
  socket_.reset();
  on_closed(closure);
}

}  // namespace dtrain::launch
