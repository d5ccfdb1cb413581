#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace dtrain::runtime {

/// SHA-256, in hexadecimal.
std::string digest_of(std::string_view bytes);

/// HMAC-SHA-256 of the parts, as 32 bytes.
std::string hmac(std::string_view key, std::initializer_list<std::string_view> parts);

}  // namespace dtrain::runtime
