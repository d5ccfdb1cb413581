#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "dtrain/files.h"

// Arrays within files. What refuses a file throws an InputError that begins with its name.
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

/// Whether some file could hold an array of this shape.
bool is_possible(Element element, const std::vector<std::int64_t>& shape);

/// Sets `array.bytes` from its element and shape, or refuses a shape that no file could have.
void measure(Array& array, const fs::path& file);

}  // namespace dtrain::formats
