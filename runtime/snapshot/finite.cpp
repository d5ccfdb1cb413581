#include "runtime/snapshot/finite.h"

#include <algorithm>
#include <cstring>

namespace dtrain::runtime {
namespace {

// A number is not finite if all bits of its exponent are set. Adding one to such an exponent
// carries into the sign bit, so the loop needs no comparison and is vectorised.
template <class Bits>
bool has_no_full_exponent(std::string_view bytes, Bits exponent) {
  const auto one = static_cast<Bits>(exponent & -exponent);
  Bits seen = 0;
  for (std::size_t at = 0; at + sizeof(Bits) <= bytes.size(); at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, bytes.data() + at, sizeof bits);
    seen |= static_cast<Bits>((bits & exponent) + one);
  }
  return seen >> ((8 * sizeof(Bits)) - 1) == 0;
}

}  // namespace

bool is_finite(formats::Element element, std::string_view bytes) {
  switch (element) {
    case formats::Element::kF64:
      return has_no_full_exponent<std::uint64_t>(bytes, 0x7ff0'0000'0000'0000);
    case formats::Element::kF32:
      return has_no_full_exponent<std::uint32_t>(bytes, 0x7f80'0000);
    case formats::Element::kF16:
      return has_no_full_exponent<std::uint16_t>(bytes, 0x7c00);
    case formats::Element::kBf16:
      return has_no_full_exponent<std::uint16_t>(bytes, 0x7f80);
    default:
      return true;
  }
}

bool copy_if_finite(std::string_view from, std::span<char> to,
                    std::optional<formats::Element> checked) {
  if (!checked) {
    std::ranges::copy(from, to.begin());
    return true;
  }
  // Each part is checked while it is still in the cache.
  constexpr std::size_t kPart = 128 << 10;
  for (std::size_t at = 0; at < from.size(); at += kPart) {
    const std::string_view part = from.substr(at, kPart);
    std::memcpy(to.data() + at, part.data(), part.size());
    if (!is_finite(*checked, part)) return false;
  }
  return true;
}

}  // namespace dtrain::runtime
