#include "launcher/network/addresses.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>

#include "dtrain/files.h"
#include "dtrain/text.h"

namespace dtrain::launch {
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

std::vector<std::string> look_up(const std::string& host, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (::getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, ::freeaddrinfo);
  std::vector<std::string> found;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next)
    found.push_back(text_of(entry->ai_addr));
  return ipv4_first(std::move(found));
}

}  // namespace

SocketEnds ends_of(int socket) {
  const auto ask = [socket](auto query) {
    sockaddr_storage storage{};
    auto* const address = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof storage;
    return query(socket, address, &size) == 0 ? text_of(address) : "";
  };
  return {ask(::getsockname), ask(::getpeername)};
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

bool is_numeric(const std::string& host) { return !look_up(host, AI_NUMERICHOST).empty(); }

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

std::uint16_t find_free_port() {
  const UniqueFd socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{.sin_family = AF_INET};
  socklen_t size = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  if (::bind(socket.get(), generic, size) == 0) ::getsockname(socket.get(), generic, &size);
  return ntohs(address.sin_port);
}

std::vector<std::string> resolve_host(const std::string& host) { return look_up(host, 0); }

bool is_this_machine(const std::string& host, const std::string& own_name) {
  const std::string wanted = to_lower(host);
  const std::string own = to_lower(own_name);
  if (wanted == own || wanted.starts_with(own + ".") || own.starts_with(wanted + ".")) return true;
  return std::ranges::any_of(resolve_host(host), [](const std::string& address) {
    return !interface_of(address).empty();
  });
}

}  // namespace dtrain::launch
