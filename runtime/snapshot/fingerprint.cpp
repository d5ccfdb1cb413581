#include "runtime/snapshot/fingerprint.h"

#include <array>
#include <cstring>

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

#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
std::uint64_t sum_of_block(const char* block) {
  constexpr std::size_t kWordsInLine = 16;
  for (std::size_t at = 0; at < kBlockWords; at += kWordsInLine)
    __builtin_prefetch(block + kBlockBytes + (at * sizeof(std::uint32_t)));
  std::uint64_t sum = 0;
  for (std::size_t at = 0; at < kBlockWords; ++at) {
    std::uint32_t word = 0;
    std::memcpy(&word, block + (at * sizeof word), sizeof word);
    sum += std::uint64_t{word} * kWordFactors[at];
  }
  return sum;
}

}  // namespace

std::uint64_t fingerprint_of(std::string_view bytes) {
  const std::size_t whole = bytes.size() / kBlockBytes;
  std::uint64_t sum = bytes.size();
  for (std::size_t block = 0; block < whole; ++block)
    sum += sum_of_block(bytes.data() + (block * kBlockBytes)) * (scramble(block) | 1U);
  std::array<char, kBlockBytes> rest{};
  bytes.substr(whole * kBlockBytes).copy(rest.data(), rest.size());
  return sum + (sum_of_block(rest.data()) * (scramble(whole) | 1U));
}

}  // namespace dtrain::runtime
