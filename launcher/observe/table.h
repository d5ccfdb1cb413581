#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "dtrain/terminal.h"

namespace dtrain::launch {

using Table = std::vector<std::vector<std::string>>;

/// `sides` has '<' or '>' for each column but the last. The first row has the headings, and a
/// column whose heading is empty is left out.
inline std::string aligned(const Table& rows, std::string_view sides) {
  std::vector<std::string> lines(rows.size());
  for (std::size_t column = 0; column < sides.size(); ++column) {
    const auto width_in = [&](const auto& row) { return visible_width(row[column]); };
    const std::size_t widest = width_in(*std::ranges::max_element(rows, {}, width_in));
    for (std::size_t at = 0; at < rows.size() && !rows[0][column].empty(); ++at) {
      const std::string gap(widest - width_in(rows[at]), ' ');
      lines[at] += (sides[column] == '<' ? rows[at][column] + gap : gap + rows[at][column]) + "  ";
    }
  }
  std::string text;
  for (std::size_t at = 0; at < rows.size(); ++at) text += lines[at] + rows[at].back() + '\n';
  return text;
}

}  // namespace dtrain::launch
