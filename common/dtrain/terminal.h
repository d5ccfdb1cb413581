#pragma once

#include <string>
#include <string_view>

namespace dtrain {

/// Moves to the start of the line and clears it.
inline constexpr std::string_view kEraseLine = "\r\x1b[K";

struct TerminalSize {
  int columns = 80;
  int rows = 24;
};

/// Whether `fd` is a terminal that understands kEraseLine.
bool can_redraw(int fd);

/// Whether `fd` is such a terminal, and NO_COLOR is not set.
bool wants_colour(int fd);

enum class Colour { kBad = 31, kGood = 32, kWarning = 33 };

std::string painted(const std::string& text, Colour colour, bool in_colour);

/// The default size where `fd` does not tell its own.
TerminalSize terminal_size(int fd);

/// `text` without the escape sequences that set colours and move the cursor.
std::string without_escapes(std::string_view text);

/// The columns that `text` takes, if each of its characters takes one.
std::size_t visible_width(std::string_view text);

}  // namespace dtrain
