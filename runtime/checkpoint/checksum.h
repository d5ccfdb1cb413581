#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace dtrain::runtime {

/// zlib's CRC-32 of `bytes`, continuing the one of what came `before` them.
std::uint32_t crc32_of(std::string_view bytes, std::uint32_t before = 0);

/// A file's size and checksums. There is one for each block, so that a reader can check the part
/// that it needs without reading the rest.
struct FileChecksums {
  std::uint64_t bytes = 0;
  std::uint32_t whole = 0;
  std::uint64_t block_bytes = 0;  ///< 0 for a file in memory, which is not checked.
  std::vector<std::uint32_t> blocks;
};

/// Computes those from a file's content, given in order and in parts of any size.
class Checksummer {
 public:
  explicit Checksummer(std::uint64_t file_bytes);
  void add(std::string_view bytes);
  const FileChecksums& result() const { return sums_; }

 private:
  FileChecksums sums_;
};

}  // namespace dtrain::runtime
