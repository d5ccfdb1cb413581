#include "runtime/ipc/addresses.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "dtrain/files.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

std::string text_of(const sockaddr* address) {
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
    return "";
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  if (::getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0)
    return "";
  constexpr std::string_view kMapped = "::ffff:";
  const std::string_view found = text.data();
  return std::string(
      found.starts_with(kMapped) && contains(found, ".") ? found.substr(kMapped.size()) : found);
}

std::vector<std::string> ipv4_first(std::vector<std::string> addresses) {
  std::ranges::stable_sort(addresses, {},
                           [](const std::string& address) { return contains(address, ":"); });
  return addresses;
}

/// Pairs of interface and address.
std::vector<std::pair<std::string, std::string>> interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<std::pair<std::string, std::string>> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const std::string address = text_of(entry->ifa_addr);
    if (!address.empty() && (entry->ifa_flags & IFF_UP) != 0)
      found.emplace_back(entry->ifa_name, address);
  }
  return found;
}

}  // namespace

std::vector<SocketAddress> look_up(const std::string& host, std::uint16_t port, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, ::freeaddrinfo);
  std::vector<SocketAddress> found;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    found.push_back({.size = entry->ai_addrlen});
    std::memcpy(&found.back().storage, entry->ai_addr, entry->ai_addrlen);
  }
  return found;
}

std::vector<std::string> resolve_host(const std::string& host) {
  std::vector<std::string> found;
  for (const SocketAddress& address : look_up(host, 0)) found.push_back(text_of(address.get()));
  return ipv4_first(std::move(found));
}

SocketEnds ends_of(int socket) {
  const auto ask = [socket](auto query) {
    SocketAddress end;
    query(socket, reinterpret_cast<sockaddr*>(&end.storage), &end.size);
    return text_of(end.get());
  };
  return {ask(::getsockname), ask(::getpeername)};
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

bool is_numeric(const std::string& host) { return !look_up(host, 0, AI_NUMERICHOST).empty(); }

std::string with_port(const std::string& host, std::uint16_t port) {
  return strf("{}:{}", contains(host, ":") ? "[" + host + "]" : host, port);
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<std::string> own_addresses() {
  std::vector<std::string> addresses;
  for (const auto& [name, address] : interfaces()) {
    if (!is_loopback(address) && !address.starts_with("fe80:")) addresses.push_back(address);
  }
  return ipv4_first(std::move(addresses));
}

std::string interface_of(const std::string& address) {
  if (is_loopback(address)) return "lo";
  for (const auto& [name, own] : interfaces()) {
    if (own == address) return name;
  }
  return "";
}

std::string own_address_towards(const std::string& host) {
  const std::vector<SocketAddress> found = look_up(host, 1);
  if (found.empty()) return "";
  const UniqueFd socket(::socket(found[0].storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (::connect(socket.get(), found[0].get(), found[0].size) != 0) return "";
  return ends_of(socket.get()).local;
}

bool is_own_name(const std::string& host) {
  const std::string wanted = to_lower(host);
  const std::string own = to_lower(host_name());
  return wanted == own || wanted.starts_with(own + ".") || own.starts_with(wanted + ".");
}

}  // namespace dtrain
