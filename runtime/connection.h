#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "dtrain/json.h"

namespace dtrain::runtime {

/// The other end has gone, or says something that is not in the protocol.
class ConnectionError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A TCP connection. Throws ConnectionError.
UniqueFd connect_to(const std::string& host, std::uint16_t port);

/// A stream socket that carries JSON objects, one to a line, and raw bytes between them. Its calls
/// block, and throw ConnectionError.
class Connection {
 public:
  using Timeout = std::optional<std::chrono::milliseconds>;

  explicit Connection(UniqueFd socket) : socket_(std::move(socket)) {}

  static Connection dial(const std::string& host, std::uint16_t port) {
    return Connection(connect_to(host, port));
  }

  void send(const Json& message);
  void write(std::string_view bytes);
  /// Writes a part of a file without copying it, so it must not change until the peer has it.
  void write_from(int file, std::uint64_t position, std::uint64_t count);

  /// Nothing if no whole line arrives in time. A line that is longer than `limit` is an error.
  std::optional<Json> try_receive(Timeout timeout, std::size_t limit = std::size_t{1} << 30);
  Json receive();
  /// For a peer that has yet to prove anything, and so gets little time and memory.
  Json receive_from_stranger();
  void read(std::span<char> bytes);
  /// Gives `write` the next `count` bytes, in parts.
  void read(std::uint64_t count, const ByteSink& write);

  /// Makes every call fail from now on. Another thread may call this to end a wait.
  void shut_down() const;

 private:
  std::size_t read_some(std::span<char> buffer);

  UniqueFd socket_;
  std::string unread_;
};

/// This machine's address on the route to `host`; empty if there is none. No packet is sent.
std::string own_address_towards(const std::string& host);

/// The process at the other end of a Unix socket.
int peer_process(int socket);

/// Whether the process at the other end of a Unix socket belongs to this one's user.
bool is_own_user(int socket);

/// Connects to a Unix socket that has no file; `name` begins with a zero byte. Returns no
/// descriptor if nothing listens there.
UniqueFd connect_to_abstract_socket(const std::string& name);
/// Returns no descriptor if the name is taken.
UniqueFd listen_on_abstract_socket(const std::string& name);

}  // namespace dtrain::runtime
