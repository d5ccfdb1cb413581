#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "dtrain/files.h"

// The headers of the binary formats that users bring. These parsers need no LibTorch, so they can
// be fuzzed. Each throws an InputError that begins with the name of `file`.
namespace dtrain::formats {

enum class Element { kF64, kF32, kF16, kBf16, kI64, kI32, kI16, kI8, kU8, kBool };

std::size_t size_of(Element element);

/// Where an array lies in a file.
struct Array {
  Element element = Element::kU8;
  std::vector<std::int64_t> shape;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  bool is_column_major = false;
};

[[noreturn]] void refuse(const fs::path& file, std::string_view problem);

/// "[3, 28, 28]".
std::string describe(const std::vector<std::int64_t>& shape);

/// Sets `array.bytes` from its element and shape, or refuses a shape that no file could have.
void measure(Array& array, const fs::path& file);

/// Refuses unless a file of `file_bytes` ends where `array` does.
void check_ends_with(const Array& array, std::uint64_t file_bytes, const fs::path& file);

inline constexpr std::size_t kLongestIdxHeader = 4 + (4 * 255);

/// `start` is the first kLongestIdxHeader bytes of an IDX file, or all of a shorter one.
Array parse_idx_header(std::string_view start, const fs::path& file);

/// `content` is a whole .npy file. The array is sure to lie within it.
Array parse_npy(std::string_view content, const fs::path& file);

}  // namespace dtrain::formats
