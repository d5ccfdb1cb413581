#include "dtrain/encoding.h"

#include <boost/locale/encoding_utf.hpp>

#include "dtrain/text.h"

namespace dtrain {
namespace {

std::string from_utf16(std::string_view bytes, bool is_big_endian) {
  std::u16string units;
  for (std::size_t at = 0; at + 1 < bytes.size(); at += 2) {
    const auto first = static_cast<unsigned char>(bytes[at]);
    const auto second = static_cast<unsigned char>(bytes[at + 1]);
    units += static_cast<char16_t>(is_big_endian ? (first << 8) | second : (second << 8) | first);
  }
  return boost::locale::conv::utf_to_utf<char>(units);
}

}  // namespace

std::string plain_text(std::string_view bytes) {
  const bool is_big = bytes.starts_with("\xFE\xFF");
  const bool is_little = bytes.starts_with("\xFF\xFE");
  std::string text = is_big || is_little ? from_utf16(bytes, is_big) : std::string(bytes);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return replace_all(replace_all(text, "\r\n", "\n"), "\r", "\n");
}

}  // namespace dtrain
