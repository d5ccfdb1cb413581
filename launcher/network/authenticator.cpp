#include "launcher/network/authenticator.h"

#include "dtrain/random_id.h"
#include "runtime/digest.h"
#include "runtime/wire.h"

namespace dtrain::launch {
namespace {

constexpr std::size_t kTagBytes = 32;

}  // namespace

Authenticator::Authenticator(std::string_view secret, std::string_view context)
    : key_(runtime::hmac(secret, {context})) {}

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
  return runtime::hmac(key_, {wire::encode(count_++), message});
}

}  // namespace dtrain::launch
