#pragma once

#include <span>

#include "runtime/ipc/handshake.h"
#include "runtime/ipc/wire.h"

namespace dtrain::runtime {

/// A stream socket that carries typed messages, and raw bytes between them. Its calls block, and
/// throw ConnectionError. None waits for longer than its patience for a peer that does nothing.
class Connection {
 public:
  /// The peer may be waiting for a slow disk.
  explicit Connection(UniqueFd socket,
                      std::chrono::milliseconds patience = std::chrono::minutes(30));

  /// Until a client has proved the key, it gets little time and memory.
  void shake_hands(Handshake::Side side, const std::string& key);

  template <class Message>
  void send(const Message& message) {
    write(wire::frame(kMessage + wire::encode(message)));
  }
  /// The peer's `receive` throws this.
  void send_error(const std::string& text) { write(wire::frame(kError + text)); }

  template <class Message>
  Message receive() {
    const std::string frame = receive_frame(UINT64_MAX);
    if (!frame.starts_with(kMessage)) throw ConnectionError(frame.substr(frame.empty() ? 0 : 1));
    return wire::decode<Message>(std::string_view(frame).substr(1));
  }

  void write(std::string_view bytes);
  /// Writes a part of a file without copying it, so it must not change until the peer has it.
  void write_from(int file, std::uint64_t position, std::uint64_t count);
  void read(std::span<char> bytes);
  /// Gives `write` the next `count` bytes, in parts.
  void read(std::uint64_t count, const ByteSink& write);

  int socket() const { return socket_.get(); }
  /// Makes every call fail from now on. Another thread may call this to end a wait.
  void shut_down() const;

 private:
  static constexpr char kMessage = 'm';
  static constexpr char kError = 'e';

  std::string receive_frame(std::uint64_t limit);

  UniqueFd socket_;
  std::chrono::milliseconds patience_;
};

}  // namespace dtrain::runtime
