#include "dtrain/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <numeric>
#include <utility>

#include "dtrain/error.h"

namespace dtrain {
namespace {

std::string shift_letters(std::string_view text, char from, char to) {
  constexpr int kLetters = 26;
  std::string result(text);
  for (char& c : result) {
    if (c >= from && c < from + kLetters) c = static_cast<char>(c - from + to);
  }
  return result;
}

constexpr std::size_t kLongestCharacter = 4;

struct Character {
  std::uint32_t code;
  std::size_t size;
};

/// A byte that begins no valid UTF-8 is a character of its own, with its value as the code.
Character first_character(std::string_view text) {
  constexpr std::array<std::uint32_t, kLongestCharacter + 1> kSmallest{0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<unsigned char>(text[0]);
  const auto size = static_cast<std::size_t>(std::countl_one(lead));
  const Character byte{lead, 1};
  if (size < 2 || size > std::min(kLongestCharacter, text.size())) return byte;
  std::uint32_t code = lead & (0x7FU >> size);
  for (const char next : text.substr(1, size - 1)) {
    if (!is_utf8_continuation(next)) return byte;
    code = (code << 6) | (static_cast<unsigned char>(next) & 0x3FU);
  }
  const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code < kSmallest.at(size) || code > 0x10FFFF || is_surrogate ? byte
                                                                      : Character{code, size};
}

bool is_unicode_control(std::uint32_t code) {
  return (code >= 0x80 && code <= 0x9F) || code == 0x061C || code == 0x200E || code == 0x200F ||
         (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

std::string detail::vformat(std::string_view pattern, std::format_args arguments) {
  return std::vformat(pattern, arguments);
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> pieces;
  if (text.empty()) return pieces;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    pieces.emplace_back(text.substr(start, end - start));
    start = end + 1;
  }
  return pieces;
}

std::string join(const std::vector<std::string>& pieces, std::string_view separator) {
  std::string result;
  for (const auto& piece : pieces) {
    if (&piece != pieces.data()) result += separator;
    result += piece;
  }
  return result;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string to_lower(std::string_view text) { return shift_letters(text, 'A', 'a'); }
std::string to_upper(std::string_view text) { return shift_letters(text, 'a', 'A'); }

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (std::size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::optional<std::int64_t> to_integer(std::string_view text) {
  std::int64_t value = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || stop != text.data() + text.size()) return std::nullopt;
  return value;
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> older(b.size() + 1);
  std::vector<std::size_t> old(b.size() + 1);
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (std::size_t i = 1; i <= a.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      const bool swapped = i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1];
      if (swapped) row[j] = std::min(row[j], older[j - 2] + 1);
    }
  }
  return row.back();
}

std::string nearest(std::string_view word, const std::vector<std::string>& candidates) {
  const std::string lower = to_lower(word);
  const auto best = std::ranges::min_element(
      candidates, {}, [&](const std::string& other) { return edit_distance(lower, other); });
  return best == candidates.end() ? "" : *best;
}

std::string escape_unicode_controls(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto [code, size] = first_character(text);
    if (is_unicode_control(code)) {
      result += size == 1 ? strf("\\x{:02x}", code) : strf("\\u{:04x}", code);
    } else {
      result += text.substr(0, size);
    }
    text.remove_prefix(size);
  }
  return result;
}

std::string_view head_of(std::string_view text, std::size_t bytes) {
  if (text.size() <= bytes) return text;
  std::size_t end = bytes;
  while (end > 0 && bytes - end + 1 < kLongestCharacter && is_utf8_continuation(text[end])) --end;
  return text.substr(0, end);
}

std::string_view tail_of(std::string_view text, std::size_t bytes) {
  if (text.size() <= bytes) return text;
  text.remove_prefix(text.size() - bytes);
  while (!text.empty() && bytes - text.size() + 1 < kLongestCharacter &&
         is_utf8_continuation(text[0]))
    text.remove_prefix(1);
  return text;
}

std::string printable(std::string_view text) {
  std::string result;
  for (const char c : escape_unicode_controls(text)) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '\n') {
      result += "\\n";
    } else if ((byte < 0x20 && c != '\t') || byte == 0x7f) {
      result += strf("\\x{:02x}", static_cast<int>(byte));
    } else {
      result += c;
    }
  }
  return result;
}

std::string in_quotes(std::string_view text) {
  constexpr std::size_t kLongest = 200;
  return strf("'{}{}'", printable(head_of(text, kLongest)), text.size() > kLongest ? "..." : "");
}

std::string shell_quote(std::string_view word) {
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%";
  if (!word.empty() && word.find_first_not_of(kPlain) == std::string_view::npos) {
    return std::string(word);
  }
  return "'" + replace_all(word, "'", "'\\''") + "'";
}

std::vector<std::string> split_shell_words(const std::string& command) {
  std::vector<std::string> words;
  bool in_word = false;
  char quote = '\0';
  for (std::size_t at = 0; at < command.size(); ++at) {
    const char c = command[at];
    if (quote == '\0' && trim({&c, 1}).empty()) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) words.emplace_back();
    if (c == '\\' && quote != '\'' && at + 1 < command.size()) {
      words.back() += command[++at];
    } else if (quote == '\0' ? c == '\'' || c == '"' : c == quote) {
      quote = quote == '\0' ? c : '\0';
    } else {
      words.back() += c;
    }
  }
  if (quote != '\0' || words.empty())
    throw InputError("must be a command with its quotes closed, not " + in_quotes(command));
  return words;
}

std::string count_of(std::int64_t count, std::string_view noun) {
  const std::string_view plural = noun.ends_with('s') ? "es" : "s";
  return strf("{} {}{}", count, noun, count == 1 ? "" : plural);
}

std::string format_seconds(double seconds) {
  const std::int64_t whole = std::llround(seconds);
  if (seconds < 9.95) return strf("{:g} s", std::round(seconds * 10) / 10);
  if (whole < 60) return strf("{} s", whole);
  if (whole < 3600) return strf("{} min {:02} s", whole / 60, whole % 60);
  return strf("{} h {:02} min", whole / 3600, whole / 60 % 60);
}

}  // namespace dtrain
