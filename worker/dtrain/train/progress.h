#pragma once

#include <cstdint>
#include <string>

namespace dtrain::detail {

/// Where training stands, for display.
struct Progress {
  std::int64_t epoch = 1;
  std::int64_t epochs = 1;
  std::int64_t step = 0;
  std::int64_t steps = 1;
  double loss = 0;
  double samples_per_second = 0;
  double seconds_left = 0;
};

/// A plain line, for a pipe or a file.
std::string progress_line(const Progress& progress);

/// A line with a bar that is narrower than `columns`, so that a terminal can redraw it in place.
std::string progress_bar(const Progress& progress, int columns);

}  // namespace dtrain::detail
