#include "runtime/listener.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <memory>

#include "dtrain/text.h"

namespace dtrain::runtime {

UniqueFd listen_on(const std::string& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  errno = EADDRNOTAVAIL;
  for (const std::string& candidate :
       address.empty() ? std::vector<std::string>{"::", "0.0.0.0"} : std::vector{address}) {
    addrinfo* found = nullptr;
    if (::getaddrinfo(candidate.c_str(), "0", &hints, &found) != 0) continue;
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
    UniqueFd socket(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int on = 1;
    const int off = 0;
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    ::setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (::bind(socket.get(), found->ai_addr, found->ai_addrlen) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0)
      return socket;
  }
  throw_errno("cannot listen for other nodes on " + in_quotes(address));
}

Listener::Listener(const std::string& address, std::function<void(Connection)> serve)
    : socket_(listen_on(address)) {
  acceptor_ = std::jthread([this, serve = std::move(serve)](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      UniqueFd socket(::accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      try {
        if (!socket) throw_errno("cannot accept");
        std::thread([serve, client = Connection(std::move(socket))]() mutable {
          try {
            serve(std::move(client));
          } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the client has gone
          }
        }).detach();
      } catch (const std::system_error&) {
        // Descriptors or threads have run out, and some may soon be free again.
        if (!stop.stop_requested()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    }
  });
}

Listener::~Listener() {
  acceptor_.request_stop();
  ::shutdown(socket_.get(), SHUT_RDWR);
}

std::uint16_t port_of(const UniqueFd& socket) {
  sockaddr_in6 address{};  // the port is at the same place for IPv4
  socklen_t size = sizeof address;
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

}  // namespace dtrain::runtime
