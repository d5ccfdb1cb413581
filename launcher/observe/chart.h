#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launcher/observe/history.h"

// The pictures of a report, as inline SVG.
namespace dtrain::launch {

/// `text` as it must stand in HTML to stay text, in an element or in a quoted attribute.
/// Its lines are made printable.
std::string escape_html(std::string_view text);

/// The CSS colour of the nth line.
std::string series_colour(std::size_t index);

struct Series {
  std::string label;
  std::size_t colour = 0;
  std::vector<Curve::Point> points;
};

enum class Over { kSteps, kSeconds };

/// Nothing if there are no points.
std::string line_chart(const std::string& title, Over over, const std::vector<Series>& lines);

/// A bar for each attempt, over time.
std::string timeline(const std::vector<RunHistory::Attempt>& attempts);

}  // namespace dtrain::launch
