#include "dtrain/formats/numbers.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "dtrain/text.h"

namespace dtrain::formats {
namespace {

constexpr std::string_view kDigits = "0123456789";

std::optional<double> plain_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool is_number = error == std::errc() && end == text.data() + text.size();
  return is_number && std::isfinite(value) ? std::optional(value) : std::nullopt;
}

/// Apostrophes and the kinds of space can only stand between thousands, so all become a space.
std::string with_plain_spaces(std::string_view text) {
  std::string plain(text);
  for (const char* mark : {"'", "\u2019", "\u00A0", "\u2009", "\u202F"})
    plain = replace_all(plain, mark, " ");
  return plain;
}

/// Groups have three digits, or before the last one two, as in India.
bool is_grouped(std::string_view whole, char mark) {
  if (whole.starts_with('+') || whole.starts_with('-')) whole.remove_prefix(1);
  const std::vector<std::string> groups = split(whole, mark);
  if (groups.size() < 2 || whole[0] == '0' || groups.back().size() != 3) return false;
  const std::size_t inner = groups[1].size();
  for (std::size_t at = 0; at + 1 < groups.size(); ++at) {
    const std::size_t size = groups[at].size();
    if (at == 0 ? size < 1 || size > inner : size != inner) return false;
  }
  return (inner == 3 || (inner == 2 && mark == ',')) &&
         whole.find_first_not_of(std::string(kDigits) + mark) == std::string_view::npos;
}

std::optional<WrittenNumber> read_grouped(const std::string& text) {
  const std::size_t first = text.find_first_of("., ");
  if (first == std::string::npos) return std::nullopt;
  const char mark = text[first];
  const std::size_t last = text.find_last_of(".,");
  const bool has_fraction = last != std::string::npos && text[last] != mark;
  const std::string whole = has_fraction ? text.substr(0, last) : text;
  if (!is_grouped(whole, mark)) return std::nullopt;
  const auto value = plain_number(replace_all(whole, {&mark, 1}, "") +
                                  (has_fraction ? "." + text.substr(last + 1) : ""));
  if (!value) return std::nullopt;
  return WrittenNumber{*value, has_fraction ? text[last] : '\0', mark == ' ' ? '\0' : mark};
}

}  // namespace

std::optional<WrittenNumber> read_number(std::string_view text) {
  const std::size_t at = text.find_first_of(".,");
  const char mark = at == std::string_view::npos ? '\0' : text[at];
  const auto value = mark == ',' ? plain_number(replace_all(text, ",", ".")) : plain_number(text);
  if (!value) return read_grouped(with_plain_spaces(text));
  return WrittenNumber{*value, mark, 0,
                       mark != 0 && at + 4 == text.size() && is_grouped(text, mark)};
}

bool looks_like_a_number(std::string_view text) {
  const std::string plain = with_plain_spaces(text.substr(text.starts_with('-') ? 1 : 0));
  return plain.find_first_not_of(std::string(kDigits) + "., ") == std::string::npos &&
         plain.find_first_of(kDigits) == 0;
}

}  // namespace dtrain::formats
