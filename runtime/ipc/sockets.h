#pragma once

#include <chrono>
#include <stdexcept>
#include <string>

#include "dtrain/files.h"

namespace dtrain {

/// The other end has gone, or says something that is not in the protocol.
class ConnectionError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct ListeningAddress {
  std::string own;   ///< Empty for all.
  std::string host;  ///< What the other nodes call it.
};

/// A TCP connection. Throws ConnectionError.
UniqueFd connect_to(const std::string& host, std::uint16_t port);
/// A TCP socket, by default on a free port. An empty `address` means all. Throws std::system_error.
UniqueFd listen_on(const std::string& address, std::uint16_t port = 0);
std::uint16_t port_of(const UniqueFd& socket);

/// Connects to a Unix socket that has no file; `name` begins with a zero byte. Returns no
/// descriptor if nothing listens there.
UniqueFd connect_to_abstract_socket(const std::string& name);
/// Returns no descriptor if the name is taken.
UniqueFd listen_on_abstract_socket(const std::string& name);

/// Returns no descriptor if it fails, and leaves the cause in errno.
UniqueFd accept_from(int listener);
/// When descriptors have run out, some may be free again after this time.
inline constexpr std::chrono::milliseconds kPauseAfterFailedAccept(100);

/// Returns false if nothing comes in that time, or a signal does.
bool await_input(int socket, std::chrono::milliseconds timeout);
/// Blocks, and returns false if the other end has gone.
bool send_all(int socket, std::string_view bytes);

/// A read or a write that blocks for so long then fails with EAGAIN. Zero is no limit.
void limit_waits(int socket, std::chrono::milliseconds patience);

/// Two connected stream sockets, or the read end and the write end of a pipe. All close on exec.
std::pair<UniqueFd, UniqueFd> make_socket_pair();
std::pair<UniqueFd, UniqueFd> make_pipe();

/// The process at the other end of a Unix socket.
int peer_process(int socket);
/// Whether the process at the other end of a Unix socket belongs to this one's user.
bool is_own_user(int socket);

}  // namespace dtrain
