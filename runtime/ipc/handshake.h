#pragma once

#include <optional>

#include "runtime/ipc/sockets.h"

namespace dtrain::runtime {

/// Of all that dtrain's processes say to each other over a network.
inline constexpr int kProtocolVersion = 8;

/// How the two ends of a connection prove a secret without sending it. It does no I/O.
///
/// They exchange greetings, and each then sends a signed message. A signature covers both ends'
/// nonces, the direction and a count, so a message cannot be replayed, reflected, reordered or
/// dropped. It does not hide the message.
class Handshake {
 public:
  enum class Side { kServer, kClient };

  // What a stranger may take.
  static constexpr std::size_t kMostBytes = 256;
  static constexpr std::chrono::seconds kTime{10};

  Handshake(Side side, std::string secret);

  std::string greeting() const;
  /// Throws ConnectionError if that end is of another version, and wire::MalformedMessage.
  void on_greeting(std::string_view frame);
  bool is_greeted() const { return !incoming_.key.empty(); }

  std::string sign(std::string_view message);
  /// Nothing if it is not the next message of a sender that has the secret.
  std::optional<std::string_view> verify(std::string_view frame);

 private:
  struct Direction {
    std::string next_tag(std::string_view message);

    std::string key;
    std::uint64_t count = 0;
  };

  Side side_;
  std::string secret_;
  std::string nonce_;
  Direction outgoing_;
  Direction incoming_;
};

}  // namespace dtrain::runtime
