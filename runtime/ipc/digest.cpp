#include "runtime/ipc/digest.h"

#include <boost/hash2/sha2.hpp>

namespace dtrain::runtime {

std::string digest_of(std::string_view bytes) {
  boost::hash2::sha2_256 hash;
  hash.update(bytes.data(), bytes.size());
  return to_string(hash.result());
}

std::string hmac(std::string_view key, std::initializer_list<std::string_view> parts) {
  boost::hash2::hmac_sha2_256 mac(reinterpret_cast<const unsigned char*>(key.data()), key.size());
  for (const std::string_view part : parts) mac.update(part.data(), part.size());
  const auto tag = mac.result();
  return {tag.begin(), tag.end()};
}

}  // namespace dtrain::runtime
