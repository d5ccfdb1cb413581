#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launcher/observe/history.h"

// The pictures of a report, as inline SVG.
namespace dtrain::launch {

/// `text` as it must stand in HTML to stay text, in an element or in a quoted attribute.
std::string escape_html(std::string_view text);

/// The CSS colour of the nth line.
std::string series_colour(std::size_t index);

struct Series {
  std::string label;
  std::size_t colour = 0;
  std::vector<RunHistory::Point> points;
};

/// Values over steps. A long series is averaged down to what the picture can show.
std::string line_chart(const std::string& title, std::vector<Series> lines);

/// A bar for each attempt, over time.
std::string timeline(const std::vector<RunHistory::Attempt>& attempts);

}  // namespace dtrain::launch
