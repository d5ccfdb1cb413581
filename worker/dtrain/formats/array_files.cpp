#include "dtrain/formats/array_files.h"

#include <algorithm>
#include <map>

#include "dtrain/text.h"

namespace dtrain::formats {
namespace {

constexpr std::string_view kCutHeader = "is truncated: it ends inside its header; fetch it again";

std::uint8_t byte_at(std::string_view bytes, std::size_t index) {
  return static_cast<std::uint8_t>(bytes[index]);
}

/// What follows `'key':` in the Python dictionary of an .npy header.
std::string_view npy_value(std::string_view header, std::string_view key, const fs::path& file) {
  const std::size_t colon = header.find(':', header.find(strf("'{}'", key)));
  if (colon == std::string_view::npos) refuse(file, strf("is damaged: its header has no {}", key));
  return trim(header.substr(colon + 1));
}

Element npy_element(std::string_view value, const fs::path& file) {
  static const std::map<std::string_view, Element> kElements{
      {"'<f8'", Element::kF64}, {"'<f4'", Element::kF32}, {"'<f2'", Element::kF16},
      {"'<i8'", Element::kI64}, {"'<i4'", Element::kI32}, {"'<i2'", Element::kI16},
      {"'|i1'", Element::kI8},  {"'|u1'", Element::kU8},  {"'|b1'", Element::kBool}};
  const auto found = kElements.find(value.substr(0, 5));
  if (found != kElements.end()) return found->second;
  refuse(file, strf("holds the type {}; save it as uint8, a signed integer or a float, with "
                    "astype('uint8'), astype('int64') or astype('float32')",
                    printable(value.substr(0, std::min<std::size_t>(value.find(','), 20)))));
}

std::vector<std::int64_t> npy_shape(std::string_view value, const fs::path& file) {
  constexpr std::string_view kDamaged = "is damaged: its header's shape is not a list of sizes";
  const std::size_t end = value.find(')');
  if (!value.starts_with('(') || end == std::string_view::npos) refuse(file, kDamaged);
  std::vector<std::int64_t> shape;
  for (const std::string& piece : split(value.substr(1, end - 1), ',')) {
    if (trim(piece).empty()) continue;
    const auto extent = to_integer(trim(piece));
    if (!extent) refuse(file, kDamaged);
    shape.push_back(*extent);
  }
  return shape;
}

}  // namespace

void check_ends_with(const Array& array, std::uint64_t file_bytes, const fs::path& file) {
  const std::uint64_t held = file_bytes - array.offset;
  if (held > array.bytes) refuse(file, "holds more data than its header declares; fetch it again");
  if (held < array.bytes) {
    refuse(file, strf("is truncated: its shape {} needs {} bytes, but it holds {}; fetch it again",
                      describe(array.shape), array.bytes, held));
  }
}

Array parse_idx_header(std::string_view start, const fs::path& file) {
  constexpr std::uint8_t kUnsignedByte = 0x08;
  if (start.size() < 4) refuse(file, kCutHeader);
  if (start[0] != 0 || start[1] != 0 || start[3] == 0)
    refuse(file, "is not an IDX file; a failed download may have left something else here");
  if (start[2] != kUnsignedByte) {
    refuse(file, strf("holds IDX type {:#04x}; only unsigned bytes (0x08) are supported",
                      int{byte_at(start, 2)}));
  }
  Array array{.shape = std::vector<std::int64_t>(byte_at(start, 3)),
              .offset = 4 + (std::uint64_t{4} * byte_at(start, 3))};
  if (start.size() < array.offset) refuse(file, kCutHeader);
  for (std::size_t at = 4; at < array.offset; ++at) {
    std::int64_t& extent = array.shape[(at / 4) - 1];
    extent = (extent << 8) | byte_at(start, at);
  }
  measure(array, file);
  if (array.bytes == 0) refuse(file, "holds no samples: its shape is " + describe(array.shape));
  return array;
}

Array parse_npy(std::string_view content, const fs::path& file) {
  if (content.starts_with("PK"))
    refuse(file, "is an .npz archive; save each array with numpy.save");
  if (!content.starts_with("\x93NUMPY"))
    refuse(file, "is not an .npy file; write it with numpy.save");
  if (content.size() < 12) refuse(file, kCutHeader);
  const std::size_t header_start = content[6] == 1 ? 10 : 12;
  std::uint64_t header_bytes = 0;
  for (std::size_t at = header_start; at-- > 8;)
    header_bytes = (header_bytes << 8) | byte_at(content, at);
  if (content.size() - header_start < header_bytes) refuse(file, kCutHeader);

  const std::string_view header = content.substr(header_start, header_bytes);
  Array array{.element = npy_element(npy_value(header, "descr", file), file),
              .shape = npy_shape(npy_value(header, "shape", file), file),
              .offset = header_start + header_bytes,
              .is_column_major = npy_value(header, "fortran_order", file).starts_with("True")};
  if (array.offset % size_of(array.element) != 0)
    refuse(file, "is damaged: its data is not aligned");
  measure(array, file);
  check_ends_with(array, content.size(), file);
  return array;
}

}  // namespace dtrain::formats
