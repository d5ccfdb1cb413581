#include "runtime/connection.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <memory>

#include <nlohmann/json.hpp>

#include "dtrain/text.h"

namespace dtrain::runtime {
namespace {

using Clock = std::chrono::steady_clock;

bool wait_until_readable(int socket, Clock::time_point deadline) {
  pollfd wanted{.fd = socket, .events = POLLIN};
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    const int ready = ::poll(&wanted, 1, static_cast<int>(std::max<std::int64_t>(left.count(), 0)));
    if (ready >= 0 || errno != EINTR) return ready != 0;
  }
}

void set_option(int socket, int level, int name, int value) {
  ::setsockopt(socket, level, name, &value, sizeof value);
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
    set_option(socket.get(), IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(socket.get(), IPPROTO_TCP, TCP_SYNCNT, 4);  // about half a minute
    // A machine that vanishes is noticed within a minute, while its kernel answers for a slow one.
    set_option(socket.get(), SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(socket.get(), IPPROTO_TCP, TCP_KEEPIDLE, 15);
    set_option(socket.get(), IPPROTO_TCP, TCP_KEEPINTVL, 5);
    if (socket && ::connect(socket.get(), address->ai_addr, address->ai_addrlen) == 0)
      return socket;
    error = errno;
  }
  throw failure(std::strerror(error));
}

void Connection::send(const Json& message) { write(to_text(message) + '\n'); }

void Connection::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) throw ConnectionError("the connection closed");
    bytes.remove_prefix(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }
}

void Connection::write_from(int file, std::uint64_t position, std::uint64_t count) {
  // sendfile has no MSG_NOSIGNAL.
  sigset_t broken_pipe;
  ::sigemptyset(&broken_pipe);
  ::sigaddset(&broken_pipe, SIGPIPE);
  ::pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
  const auto end = static_cast<off_t>(position + count);
  for (auto at = static_cast<off_t>(position); at < end;) {
    const ssize_t sent = ::sendfile(socket_.get(), file, &at, static_cast<std::size_t>(end - at));
    if (sent == 0 || (sent < 0 && errno != EINTR)) throw ConnectionError("the connection closed");
  }
}

std::size_t Connection::read_some(std::span<char> buffer) {
  while (true) {
    const ssize_t count = ::recv(socket_.get(), buffer.data(), buffer.size(), 0);
    if (count > 0) return static_cast<std::size_t>(count);
    if (count == 0 || errno != EINTR) throw ConnectionError("the connection closed");
  }
}

std::optional<Json> Connection::try_receive(Timeout timeout, std::size_t limit) {
  const Clock::time_point began = Clock::now();
  std::size_t end = unread_.find('\n');
  while (end == std::string::npos) {
    if (unread_.size() > limit) throw ConnectionError("a message is too long");
    if (timeout && !wait_until_readable(socket_.get(), began + *timeout)) return std::nullopt;
    std::array<char, 16384> block;
    const std::size_t searched = unread_.size();
    unread_.append(block.data(), read_some(block));
    end = unread_.find('\n', searched);
  }
  Json message = parse_shallow(std::string_view(unread_).substr(0, end));
  unread_.erase(0, end + 1);
  if (!message.is_object()) throw ConnectionError("a message is not a JSON object");
  return message;
}

Json Connection::receive() { return *try_receive(std::nullopt); }

void Connection::read(std::span<char> bytes) {
  std::size_t have = unread_.copy(bytes.data(), bytes.size());
  unread_.erase(0, have);
  while (have < bytes.size()) have += read_some(bytes.subspan(have));
}

Json Connection::receive_from_stranger() {
  std::optional<Json> message = try_receive(std::chrono::seconds(10), 4096);
  if (!message) throw ConnectionError("it does not answer");
  return std::move(*message);
}

void Connection::read(std::uint64_t count, const ByteSink& write) {
  constexpr std::uint64_t kBytesThatStayInTheCache = 256 << 10;
  std::string block;
  for (std::uint64_t left = count; left > 0; left -= block.size()) {
    block.resize(std::min(left, kBytesThatStayInTheCache));
    read(block);
    write(block);
  }
}

void Connection::shut_down() const { ::shutdown(socket_.get(), SHUT_RDWR); }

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
