#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <vector>

/// Addresses are numeric text. An IPv4 address never appears in its IPv6 disguise.
namespace dtrain {

struct SocketAddress {
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
};

/// In the system's order of preference. Empty if the name does not resolve.
std::vector<SocketAddress> look_up(const std::string& host, std::uint16_t port, int flags = 0);

/// The same as text, with IPv4 first.
std::vector<std::string> resolve_host(const std::string& host);

struct SocketEnds {
  std::string local;
  std::string peer;
};

SocketEnds ends_of(int socket);

bool is_loopback(const std::string& address);
bool is_numeric(const std::string& host);

/// "host:port", with brackets around an IPv6 address.
std::string with_port(const std::string& host, std::uint16_t port);

std::string host_name();

/// The addresses of this machine's running interfaces, IPv4 first, without loopback and link-local.
std::vector<std::string> own_addresses();

/// This machine's address on the route to `host`; empty if there is none. No packet is sent.
std::string own_address_towards(const std::string& host);

/// The interface that has `address`; empty if none does.
std::string interface_of(const std::string& address);

/// Whether `host` is this machine's name, with or without a domain.
bool is_own_name(const std::string& host);

}  // namespace dtrain
