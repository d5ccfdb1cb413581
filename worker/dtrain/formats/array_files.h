#pragma once

#include "dtrain/formats/array.h"

// The headers of the binary formats that users bring. These parsers need no LibTorch, so they can
// be fuzzed. Each throws an InputError that begins with the name of `file`.
namespace dtrain::formats {

/// Refuses unless a file of `file_bytes` ends where `array` does.
void check_ends_with(const Array& array, std::uint64_t file_bytes, const fs::path& file);

inline constexpr std::size_t kLongestIdxHeader = 4 + (4 * 255);

/// `start` is the first kLongestIdxHeader bytes of an IDX file, or all of a shorter one.
Array parse_idx_header(std::string_view start, const fs::path& file);

/// NumPy has more types than Element. For those, `element` is one of the same size; a long double
/// is two of them, along a further dimension that runs fastest.
struct NpyArray : Array {
  enum class Stored { kAsElement, kUnsigned, kLongDouble };

  Stored stored = Stored::kAsElement;
  bool is_big_endian = false;
  std::string type;  ///< As NumPy calls it, such as uint16.
};

/// `content` is a whole .npy file. The array is sure to lie within it.
NpyArray parse_npy(std::string_view content, const fs::path& file);

}  // namespace dtrain::formats
