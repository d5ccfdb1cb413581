#pragma once

#include <cstdint>
#include <format>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dtrain {

namespace detail {
std::string vformat(std::string_view pattern, std::format_args arguments);
}

/// std::format with its machinery compiled once, not in every file.
template <class... Arguments>
std::string strf(std::format_string<const Arguments&...> pattern, const Arguments&... arguments) {
  return detail::vformat(pattern.get(), std::make_format_args(arguments...));
}

/// The pieces between separators, empty ones included. Empty text has no pieces.
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& pieces, std::string_view separator);
std::string_view trim(std::string_view text);
std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);
bool contains(std::string_view text, std::string_view part);

/// A whole decimal number and nothing else.
std::optional<std::int64_t> to_integer(std::string_view text);

/// The number of typing slips (insert, drop, change, swap) between two words.
std::size_t edit_distance(std::string_view a, std::string_view b);

/// The candidate that is the fewest slips away from `word`; empty if there are none.
std::string nearest(std::string_view word, const std::vector<std::string>& candidates);

inline bool is_utf8_continuation(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0) == 0x80;
}

/// `text` with the controls beyond ASCII escaped: C1, as UTF-8 or as a lone byte, and those that
/// break a line or change the direction of writing. Valid JSON keeps its meaning.
std::string escape_unicode_controls(std::string_view text);

/// `text` with all control characters but the tab escaped, safe to put into a message.
std::string printable(std::string_view text);

/// At most `bytes` from the start or the end of `text`, without a part of a UTF-8 character.
std::string_view head_of(std::string_view text, std::size_t bytes);
std::string_view tail_of(std::string_view text, std::size_t bytes);

/// `text` in quotes for a message: printable, and cut short if it is long.
std::string in_quotes(std::string_view text);

/// `word` as a POSIX shell would need it typed.
std::string shell_quote(std::string_view word);

/// The words of a command, with a shell's quotes and backslashes but none of its expansions.
/// Throws InputError.
std::vector<std::string> split_shell_words(const std::string& command);

/// "1 rank", "2 ranks".
std::string count_of(std::int64_t count, std::string_view noun);

/// "0.4 s", "12 s", "3 min 05 s", "2 h 07 min".
std::string format_seconds(double seconds);

}  // namespace dtrain
