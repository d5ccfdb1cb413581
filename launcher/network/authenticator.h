#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace dtrain::launch {

/// Authenticates the messages that go one way on one connection. It does not hide them.
///
/// Its key comes from the job's secret and a `context` of direction and both ends' nonces, and
/// each tag covers a count, so a message cannot be replayed, reflected, reordered or dropped.
class Authenticator {
 public:
  Authenticator(std::string_view secret, std::string_view context);

  std::string sign(std::string_view message);

  /// Nothing if it is not the next message of a sender that has the secret.
  std::optional<std::string_view> verify(std::string_view tagged);

 private:
  std::string next_tag(std::string_view message);

  std::string key_;
  std::uint64_t count_ = 0;
};

}  // namespace dtrain::launch
