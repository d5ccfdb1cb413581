#pragma once

#include <chrono>

namespace dtrain {

/// Seconds since 1970. They are cut to whole microseconds, which keeps them short as text.
inline double epoch_seconds() {
  const auto now = std::chrono::floor<std::chrono::microseconds>(std::chrono::system_clock::now());
  return std::chrono::duration<double>(now.time_since_epoch()).count();
}

}  // namespace dtrain
