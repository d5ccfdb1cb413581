#include "runtime/checkpoint/checksum.h"

#include <algorithm>
#include <bit>

#include <zlib.h>

namespace dtrain::runtime {

std::uint32_t crc32_of(std::string_view bytes, std::uint32_t before) {
  if (bytes.empty()) return before;  // zlib starts anew at a null pointer
  return static_cast<std::uint32_t>(
      ::crc32_z(before, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

Checksummer::Checksummer(std::uint64_t file_bytes) {
  // Blocks grow with the file, so that the manifest does not.
  constexpr std::uint64_t kSmallestBlock = 64 << 10;
  constexpr std::uint64_t kMostBlocks = 4096;
  sums_.block_bytes = std::max(kSmallestBlock, std::bit_ceil(file_bytes / kMostBlocks));
}

void Checksummer::add(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::uint64_t filled = sums_.bytes % sums_.block_bytes;
    const std::string_view part = bytes.substr(0, sums_.block_bytes - filled);
    const std::uint32_t sum = crc32_of(part);
    const auto append_to = [&](std::uint32_t& earlier) {
      earlier = static_cast<std::uint32_t>(
          ::crc32_combine(earlier, sum, static_cast<z_off_t>(part.size())));
    };
    append_to(filled == 0 ? sums_.blocks.emplace_back() : sums_.blocks.back());
    append_to(sums_.whole);
    sums_.bytes += part.size();
    bytes.remove_prefix(part.size());
  }
}

}  // namespace dtrain::runtime
