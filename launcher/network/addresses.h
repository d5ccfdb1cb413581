#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Addresses are numeric text. An IPv4 address never appears in its IPv6 disguise.
namespace dtrain::launch {

struct SocketEnds {
  std::string local;
  std::string peer;
};

SocketEnds ends_of(int socket);

bool is_loopback(const std::string& address);
bool is_numeric(const std::string& host);

/// The addresses of this machine's running interfaces, IPv4 first, without loopback and link-local.
std::vector<std::string> own_addresses();

/// The interface that has `address`; empty if none does.
std::string interface_of(const std::string& address);

/// A TCP port that nothing on this machine uses just now; 0 if there is none.
std::uint16_t find_free_port();

/// IPv4 first. Empty if the name does not resolve.
std::vector<std::string> resolve_host(const std::string& host);

/// Whether `host` is this machine, by its name even if that does not resolve, or by an address.
bool is_this_machine(const std::string& host, const std::string& own_name);

}  // namespace dtrain::launch
