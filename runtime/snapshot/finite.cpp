#include "runtime/snapshot/finite.h"

#include <algorithm>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace dtrain::runtime {
namespace {

/// The bits of the exponents in 64 bits' worth of numbers, and the lowest of each.
///
/// A number is not finite if all bits of its exponent are set. Adding one to such an exponent
/// carries into the sign bit, so the loops need no comparison, and serve numbers of any width.
struct Exponents {
  std::uint64_t all = 0;
  std::uint64_t ones = 0;

  std::uint64_t carries(std::uint64_t bits) const { return (bits & all) + ones; }
  bool has_none_full(std::uint64_t seen) const { return (seen & (all + ones)) == 0; }
};

Exponents exponents_of(std::optional<formats::Element> element) {
  switch (element.value_or(formats::Element::kU8)) {
    case formats::Element::kF64:
      return {0x7ff0'0000'0000'0000, 0x0010'0000'0000'0000};
    case formats::Element::kF32:
      return {0x7f80'0000'7f80'0000, 0x0080'0000'0080'0000};
    case formats::Element::kF16:
      return {0x7c00'7c00'7c00'7c00, 0x0400'0400'0400'0400};
    case formats::Element::kBf16:
      return {0x7f80'7f80'7f80'7f80, 0x0080'0080'0080'0080};
    default:
      return {};
  }
}

std::uint64_t scan(const Exponents& exponents, std::string_view bytes) {
  std::uint64_t seen = 0;
  std::uint64_t bits = 0;
  const std::size_t whole = bytes.size() / sizeof bits * sizeof bits;
  for (std::size_t at = 0; at < whole; at += sizeof bits) {
    std::memcpy(&bits, bytes.data() + at, sizeof bits);
    seen |= exponents.carries(bits);
  }
  bits = 0;
  bytes.substr(whole).copy(reinterpret_cast<char*>(&bits), sizeof bits);
  return seen | exponents.carries(bits);
}

std::uint64_t copy_and_scan(const Exponents& exponents, std::string_view from, char* to) {
  // Each part is checked while it is still in the cache.
  constexpr std::size_t kPart = 128 << 10;
  std::uint64_t seen = 0;
  for (std::size_t at = 0; at < from.size(); at += kPart) {
    const std::string_view part = from.substr(at, kPart);
    part.copy(to + at, part.size());
    if (exponents.all != 0) seen |= scan(exponents, part);
  }
  return seen;
}

#ifdef __SSE2__
// NOLINTBEGIN(portability-simd-intrinsics): only these can store past the cache.

/// Nothing reads a snapshot soon. Storing past the cache spares reading the slot before it is
/// overwritten, which nearly halves the time, and leaves the cache to the training.
std::uint64_t stream_and_scan(const Exponents& exponents, std::string_view from, char* to) {
  constexpr std::size_t kLine = 64;
  constexpr std::size_t kAhead = 4096;
  const std::size_t begin = std::min(-reinterpret_cast<std::uintptr_t>(to) % kLine, from.size());
  const std::size_t end = from.size() - ((from.size() - begin) % kLine);
  const __m128i all = _mm_set1_epi64x(static_cast<std::int64_t>(exponents.all));
  const __m128i ones = _mm_set1_epi64x(static_cast<std::int64_t>(exponents.ones));
  __m128i seen = _mm_setzero_si128();
  for (std::size_t line = begin; line < end; line += kLine) {
    _mm_prefetch(from.data() + std::min(line + kAhead, end), _MM_HINT_T0);
    for (std::size_t at = line; at < line + kLine; at += sizeof seen) {
      const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from.data() + at));
      seen = _mm_or_si128(seen, _mm_add_epi64(_mm_and_si128(bits, all), ones));
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), bits);
    }
  }
  _mm_sfence();
  return static_cast<std::uint64_t>(seen[0]) | static_cast<std::uint64_t>(seen[1]) |
         copy_and_scan(exponents, from.substr(0, begin), to) |
         copy_and_scan(exponents, from.substr(end), to + end);
}

// NOLINTEND(portability-simd-intrinsics)
#endif

}  // namespace

bool is_finite(formats::Element element, std::string_view bytes) {
  const Exponents exponents = exponents_of(element);
  return exponents.has_none_full(scan(exponents, bytes));
}

bool copy_if_finite(std::string_view from, std::span<char> to,
                    std::optional<formats::Element> checked) {
  const Exponents exponents = exponents_of(checked);
#ifdef __SSE2__
  constexpr std::size_t kFewestStreamed = 64 << 10;
  if (from.size() >= kFewestStreamed)
    return exponents.has_none_full(stream_and_scan(exponents, from, to.data()));
#endif
  return exponents.has_none_full(copy_and_scan(exponents, from, to.data()));
}

}  // namespace dtrain::runtime
