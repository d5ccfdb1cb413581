#include "dtrain/config/scalar.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "dtrain/text.h"

namespace dtrain::config {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Drops what from_chars does not know: a plus sign, and underscores between digits.
std::string plain_digits(std::string_view text) {
  text = trim(text);
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool between_digits =
        i > 0 && i + 1 < text.size() && is_digit(text[i - 1]) && is_digit(text[i + 1]);
    if (text[i] != '_' || !between_digits) result += text[i];
  }
  return result;
}

}  // namespace

std::optional<std::int64_t> parse_integer(std::string_view text) {
  if (const auto exact = to_integer(plain_digits(text))) return exact;
  constexpr double kLargestExact = 0x1p53;
  const std::optional<double> number = parse_number(text);
  if (!number || std::trunc(*number) != *number || std::abs(*number) >= kLargestExact) {
    return std::nullopt;
  }
  return static_cast<std::int64_t>(*number);
}

std::optional<double> parse_number(std::string_view text) {
  const std::string digits = plain_digits(text);
  const char* const end = digits.data() + digits.size();
  double value = 0;
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  if (error != std::errc() || stop != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

std::optional<bool> parse_boolean(std::string_view text) {
  const std::string word = to_lower(trim(text));
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  return std::nullopt;
}

std::string format_number(double value) {
  std::string text = strf("{}", value);
  if (!contains(text, ".")) text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

}  // namespace dtrain::config
