#include "dtrain/formats/array_files.h"

#include <algorithm>
#include <map>
#include <tuple>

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

NpyArray npy_type(std::string_view value, const fs::path& file) {
  using enum Element;
  using enum NpyArray::Stored;
  static const std::map<std::string_view, std::tuple<const char*, Element, NpyArray::Stored>>
      kTypes{{"f2", {"float16", kF16, kAsElement}}, {"f4", {"float32", kF32, kAsElement}},
             {"f8", {"float64", kF64, kAsElement}}, {"f16", {"longdouble", kF64, kLongDouble}},
             {"i1", {"int8", kI8, kAsElement}},     {"i2", {"int16", kI16, kAsElement}},
             {"i4", {"int32", kI32, kAsElement}},   {"i8", {"int64", kI64, kAsElement}},
             {"u1", {"uint8", kU8, kAsElement}},    {"u2", {"uint16", kI16, kUnsigned}},
             {"u4", {"uint32", kI32, kUnsigned}},   {"u8", {"uint64", kI64, kUnsigned}},
             {"b1", {"bool", kBool, kAsElement}}};
  const std::string_view quoted = value.substr(0, value.find('\'', 1));
  const auto found =
      quoted.size() > 2 && quoted[0] == '\'' ? kTypes.find(quoted.substr(2)) : kTypes.end();
  if (found == kTypes.end()) {
    refuse(
        file,
        strf("holds the type {}, which is not real numbers; convert it, as with astype('float32')",
             printable(value.substr(0, std::min<std::size_t>(value.find(','), 20)))));
  }
  NpyArray array;
  std::tie(array.type, array.element, array.stored) = found->second;
  array.is_big_endian = quoted[1] == '>';
  return array;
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

NpyArray parse_npy(std::string_view content, const fs::path& file) {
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
  NpyArray array = npy_type(npy_value(header, "descr", file), file);
  array.shape = npy_shape(npy_value(header, "shape", file), file);
  array.offset = header_start + header_bytes;
  array.is_column_major = npy_value(header, "fortran_order", file).starts_with("True");
  if (array.stored == NpyArray::Stored::kLongDouble)
    array.shape.insert(array.is_column_major ? array.shape.begin() : array.shape.end(), 2);
  if (array.offset % size_of(array.element) != 0)
    refuse(file, "is damaged: its data is not aligned");
  measure(array, file);
  check_ends_with(array, content.size(), file);
  return array;
}

}  // namespace dtrain::formats
