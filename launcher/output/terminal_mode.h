#pragma once

#include <termios.h>
#include <unistd.h>

namespace dtrain::launch {

/// Puts the terminal's mode back at the end. A rank that is killed at a debugger's prompt would
/// leave it without echo.
class TerminalModeGuard {
 public:
  TerminalModeGuard() : is_saved_(is_in_foreground() && ::tcgetattr(STDIN_FILENO, &mode_) == 0) {}

  ~TerminalModeGuard() {
    // In a pipeline the mode may be a pager's, which puts its own back.
    if (is_saved_ && is_in_foreground() && ::isatty(STDOUT_FILENO) != 0)
      ::tcsetattr(STDIN_FILENO, TCSANOW, &mode_);
  }

  TerminalModeGuard(const TerminalModeGuard&) = delete;
  TerminalModeGuard& operator=(const TerminalModeGuard&) = delete;

 private:
  static bool is_in_foreground() { return ::tcgetpgrp(STDIN_FILENO) == ::getpgrp(); }

  termios mode_{};
  bool is_saved_;
};

}  // namespace dtrain::launch
