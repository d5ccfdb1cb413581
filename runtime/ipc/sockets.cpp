#include "runtime/ipc/sockets.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "dtrain/text.h"
#include "runtime/ipc/addresses.h"

namespace dtrain {
namespace {

void set_option(int socket, int level, int name, int value) {
  ::setsockopt(socket, level, name, &value, sizeof value);
}

UniqueFd tcp_socket_for(const SocketAddress& address) {
  UniqueFd socket(::socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!socket) return socket;
  set_option(socket.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  // A machine that vanishes is noticed within a minute, while its kernel answers for a slow one.
  set_option(socket.get(), SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket.get(), IPPROTO_TCP, TCP_KEEPIDLE, 15);
  set_option(socket.get(), IPPROTO_TCP, TCP_KEEPINTVL, 5);
  return socket;
}

ucred peer_of(int socket) {
  ucred peer{.uid = static_cast<uid_t>(-1)};
  socklen_t size = sizeof peer;
  ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

UniqueFd abstract_socket(const std::string& name, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t size = name.copy(address.sun_path, sizeof address.sun_path);
  UniqueFd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + size);
  if (attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), length) != 0) return {};
  return socket;
}

}  // namespace

UniqueFd connect_to(const std::string& host, std::uint16_t port) {
  const char* problem = "the name does not resolve";
  for (const SocketAddress& address : look_up(host, port)) {
    UniqueFd socket = tcp_socket_for(address);
    set_option(socket.get(), IPPROTO_TCP, TCP_SYNCNT, 4);  // about half a minute
    if (socket && ::connect(socket.get(), address.get(), address.size) == 0) return socket;
    problem = std::strerror(errno);
  }
  throw ConnectionError(strf("cannot connect to {} port {}: {}", printable(host), port, problem));
}

UniqueFd listen_on(const std::string& address, std::uint16_t port) {
  const bool has_ipv6 =
      address.empty() && UniqueFd(::socket(AF_INET6, SOCK_CLOEXEC | SOCK_STREAM, 0));
  const std::string everywhere = has_ipv6 ? "::" : "0.0.0.0";
  const auto found = look_up(address.empty() ? everywhere : address, port, AI_NUMERICHOST);
  errno = EADDRNOTAVAIL;
  if (UniqueFd socket = found.empty() ? UniqueFd() : tcp_socket_for(found[0])) {
    set_option(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
    set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, port != 0 ? 1 : 0);
    if (::bind(socket.get(), found[0].get(), found[0].size) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0)
      return socket;
  }
  throw_errno("cannot listen for other nodes on " + in_quotes(address));
}

std::uint16_t port_of(const UniqueFd& socket) {
  sockaddr_in6 address{};  // the port is at the same place for IPv4
  socklen_t size = sizeof address;
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

UniqueFd accept_from(int listener) {
  return UniqueFd(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
}

bool await_input(int socket, std::chrono::milliseconds timeout) {
  pollfd wanted{.fd = socket, .events = POLLIN};
  return ::poll(&wanted, 1, static_cast<int>(timeout.count())) > 0;
}

bool send_all(int socket, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    bytes.remove_prefix(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }
  return true;
}

// A wait that is suspended ends with EINTR and begins afresh, so a suspended job loses nothing.
void limit_waits(int socket, std::chrono::milliseconds patience) {
  const timeval time{patience.count() / 1000, patience.count() % 1000 * 1000};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    ::setsockopt(socket, SOL_SOCKET, option, &time, sizeof time);
}

std::pair<UniqueFd, UniqueFd> make_socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw_errno("cannot create a socket pair");
  return {UniqueFd(ends[0]), UniqueFd(ends[1])};
}

std::pair<UniqueFd, UniqueFd> make_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw_errno("cannot create a pipe");
  return {UniqueFd(ends[0]), UniqueFd(ends[1])};
}

int peer_process(int socket) { return peer_of(socket).pid; }

bool is_own_user(int socket) { return peer_of(socket).uid == ::geteuid(); }

UniqueFd connect_to_abstract_socket(const std::string& name) {
  return abstract_socket(name, ::connect);
}

UniqueFd listen_on_abstract_socket(const std::string& name) {
  UniqueFd socket = abstract_socket(name, ::bind);
  if (socket) ::listen(socket.get(), SOMAXCONN);
  return socket;
}

}  // namespace dtrain
