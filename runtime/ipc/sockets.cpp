#include "runtime/ipc/sockets.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <memory>

#include "dtrain/text.h"

namespace dtrain::runtime {
namespace {

void set_option(int socket, int level, int name, int value) {
  ::setsockopt(socket, level, name, &value, sizeof value);
}

void tune(int socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  // A machine that vanishes is noticed within a minute, while its kernel answers for a slow one.
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 15);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 5);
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
  const auto failure = [&](const char* reason) {
    return ConnectionError(strf("cannot connect to {} port {}: {}", printable(host), port, reason));
  };
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found))
    throw failure(::gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(found, ::freeaddrinfo);

  int error = 0;
  for (const addrinfo* address = found; address != nullptr; address = address->ai_next) {
    UniqueFd socket(::socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    tune(socket.get());
    set_option(socket.get(), IPPROTO_TCP, TCP_SYNCNT, 4);  // about half a minute
    if (socket && ::connect(socket.get(), address->ai_addr, address->ai_addrlen) == 0)
      return socket;
    error = errno;
  }
  throw failure(std::strerror(error));
}

UniqueFd listen_on(const std::string& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  errno = EADDRNOTAVAIL;
  for (const std::string& candidate :
       address.empty() ? std::vector<std::string>{"::", "0.0.0.0"} : std::vector{address}) {
    addrinfo* found = nullptr;
    if (::getaddrinfo(candidate.c_str(), "0", &hints, &found) != 0) continue;
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
    UniqueFd socket(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    tune(socket.get());
    set_option(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (::bind(socket.get(), found->ai_addr, found->ai_addrlen) == 0 &&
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

std::string own_address_towards(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), "1", &hints, &found) != 0) return "";
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  const UniqueFd socket(::socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage{};
  auto* const own = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  std::array<char, NI_MAXHOST> text{};
  if (::connect(socket.get(), found->ai_addr, found->ai_addrlen) == 0 &&
      ::getsockname(socket.get(), own, &size) == 0)
    ::getnameinfo(own, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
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

}  // namespace dtrain::runtime
