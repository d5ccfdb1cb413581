#include "dtrain/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "dtrain/text.h"

namespace dtrain {

bool can_redraw(int fd) {
  const char* const kind = std::getenv("TERM");
  return ::isatty(fd) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

bool wants_colour(int fd) {
  const char* const refusal = std::getenv("NO_COLOR");
  return can_redraw(fd) && (refusal == nullptr || *refusal == '\0');
}

std::string painted(const std::string& text, Colour colour, bool in_colour) {
  return in_colour ? "\x1b[" + std::to_string(static_cast<int>(colour)) + "m" + text + "\x1b[0m"
                   : text;
}

TerminalSize terminal_size(int fd) {
  winsize size{};
  if (::ioctl(fd, TIOCGWINSZ, &size) != 0 || size.ws_col == 0) return {};
  return {.columns = size.ws_col, .rows = size.ws_row};
}

std::string without_escapes(std::string_view text) {
  constexpr std::string_view kIntroducer = "\x1b[";
  std::string plain;
  for (std::size_t start = text.find(kIntroducer); start != std::string_view::npos;
       start = text.find(kIntroducer)) {
    plain += text.substr(0, start);
    const std::size_t command = text.find_first_not_of("0123456789;:?", start + kIntroducer.size());
    text.remove_prefix(command == std::string_view::npos ? text.size() : command + 1);
  }
  return plain.append(text);
}

std::size_t visible_width(std::string_view text) {
  return static_cast<std::size_t>(std::ranges::count_if(without_escapes(text), [](char byte) {
    return !is_utf8_continuation(byte) && byte != '\r';
  }));
}

}  // namespace dtrain
