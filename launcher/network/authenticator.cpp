#include "launcher/network/authenticator.h"

#include <boost/hash2/sha2.hpp>

#include "dtrain/random_id.h"
#include "runtime/wire.h"

namespace dtrain::launch {
namespace {

constexpr std::size_t kTagBytes = 32;

std::string hmac(std::string_view key, std::initializer_list<std::string_view> parts) {
  boost::hash2::hmac_sha2_256 mac(reinterpret_cast<const unsigned char*>(key.data()), key.size());
  for (const std::string_view part : parts) mac.update(part.data(), part.size());
  const auto tag = mac.result();
  return {tag.begin(), tag.end()};
}

}  // namespace

std::string digest_of(std::string_view bytes) {
  boost::hash2::sha2_256 hash;
  hash.update(bytes.data(), bytes.size());
  return to_string(hash.result());
}

Authenticator::Authenticator(std::string_view secret, std::string_view context)
    : key_(hmac(secret, {context})) {}

std::string Authenticator::sign(std::string_view message) {
  return next_tag(message).append(message);
}

std::optional<std::string_view> Authenticator::verify(std::string_view tagged) {
  if (tagged.size() < kTagBytes) return std::nullopt;
  const std::string_view message = tagged.substr(kTagBytes);
  return equal_in_constant_time(next_tag(message), tagged.substr(0, kTagBytes))
             ? std::optional(message)
             : std::nullopt;
}

std::string Authenticator::next_tag(std::string_view message) {
  return hmac(key_, {wire::encode(count_++), message});
}

}  // namespace dtrain::launch
