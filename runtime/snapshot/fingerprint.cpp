#include "runtime/snapshot/fingerprint.h"

#include <array>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace dtrain::runtime {
namespace {

// A position's constant is that of its place in a block, times that of the block. The table stays
// in the cache, and its products fit the widest multiplication that every vector unit has.
constexpr std::size_t kBlockWords = 1024;
constexpr std::size_t kBlockBytes = kBlockWords * sizeof(std::uint32_t);
constexpr auto kWordFactors = [] {
  std::array<std::uint32_t, kBlockWords> factors{};
  for (std::size_t at = 0; at < kBlockWords; ++at)
    factors[at] = static_cast<std::uint32_t>(scramble(at)) | 1U;
  return factors;
}();

std::uint64_t plain_sum_of(const char* block) {
  std::uint64_t sum = 0;
  for (std::size_t at = 0; at < kBlockWords; ++at) {
    std::uint32_t word = 0;
    std::memcpy(&word, block + (at * sizeof word), sizeof word);
    sum += std::uint64_t{word} * kWordFactors[at];
  }
  return sum;
}

#ifdef __x86_64__
// NOLINTBEGIN(portability-simd-intrinsics): the compiler's own vectors take three times as long.
[[gnu::target("avx2")]] std::uint64_t vector_sum_of(const char* block) {
  constexpr std::size_t kLine = 64;
  const auto* const factors = reinterpret_cast<const char*>(kWordFactors.data());
  __m256i even = _mm256_setzero_si256();
  __m256i odd = even;
  for (std::size_t line = 0; line < kBlockBytes; line += kLine) {
    __builtin_prefetch(block + kBlockBytes + line);
    for (std::size_t at = line; at < line + kLine; at += sizeof even) {
      const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(block + at));
      const __m256i own = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(factors + at));
      even = _mm256_add_epi64(even, _mm256_mul_epu32(words, own));
      odd = _mm256_add_epi64(
          odd, _mm256_mul_epu32(_mm256_srli_epi64(words, 32), _mm256_srli_epi64(own, 32)));
    }
  }
  std::array<std::uint64_t, 4> lanes{};
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(lanes.data()), _mm256_add_epi64(even, odd));
  return lanes[0] + lanes[1] + lanes[2] + lanes[3];
}
// NOLINTEND(portability-simd-intrinsics)
#endif

std::uint64_t sum_of(const char* block) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return vector_sum_of(block);
#endif
  return plain_sum_of(block);
}

}  // namespace

std::uint64_t fingerprint_of(std::string_view bytes, std::size_t offset) {
  const std::size_t whole = bytes.size() / kBlockBytes;
  const auto factor = [&](std::size_t block) {
    return scramble((offset / kBlockBytes) + block) | 1U;
  };
  std::uint64_t sum = bytes.size();
  for (std::size_t block = 0; block < whole; ++block)
    sum += sum_of(bytes.data() + (block * kBlockBytes)) * factor(block);
  if (bytes.size() % kBlockBytes == 0) return sum;
  std::array<char, kBlockBytes> rest{};
  bytes.substr(whole * kBlockBytes).copy(rest.data(), rest.size());
  return sum + (sum_of(rest.data()) * factor(whole));
}

}  // namespace dtrain::runtime
