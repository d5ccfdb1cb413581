#include "runtime/ipc/handshake.h"

#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "runtime/ipc/digest.h"
#include "runtime/ipc/wire.h"

namespace dtrain::runtime {
namespace {

constexpr std::size_t kTagBytes = 32;

/// This must keep its layout in every version.
struct Greeting {
  int version = kProtocolVersion;
  std::string nonce;
};

}  // namespace

Handshake::Handshake(Side side, std::string secret)
    : side_(side), secret_(std::move(secret)), nonce_(random_id() + random_id()) {}

std::string Handshake::greeting() const { return wire::encode(Greeting{.nonce = nonce_}); }

void Handshake::on_greeting(std::string_view frame) {
  const auto theirs = wire::decode<Greeting>(frame);
  if (theirs.version != kProtocolVersion) {
    throw ConnectionError(
        strf("its dtrain speaks protocol version {} and this one {}; install the same release "
             "everywhere",
             theirs.version, kProtocolVersion));
  }
  const bool is_client = side_ == Side::kClient;
  const auto key = [&](bool to_client) {
    return hmac(secret_,
                {wire::encode(std::vector<std::string>{to_client ? "to client" : "to server",
                                                       is_client ? nonce_ : theirs.nonce,
                                                       is_client ? theirs.nonce : nonce_})});
  };
  incoming_ = {key(is_client)};
  outgoing_ = {key(!is_client)};
}

std::string Handshake::sign(std::string_view message) {
  return outgoing_.next_tag(message).append(message);
}

std::optional<std::string_view> Handshake::verify(std::string_view frame) {
  if (!is_greeted() || frame.size() < kTagBytes) return std::nullopt;
  const std::string_view message = frame.substr(kTagBytes);
  return equal_in_constant_time(incoming_.next_tag(message), frame.substr(0, kTagBytes))
             ? std::optional(message)
             : std::nullopt;
}

std::string Handshake::Direction::next_tag(std::string_view message) {
  return hmac(key, {wire::encode(count++), message});
}

}  // namespace dtrain::runtime
