#pragma once

#include <optional>
#include <string_view>

namespace dtrain::formats {

/// A number as a spreadsheet shows it: 1965, 9581,24, 9,581.24, 9.581,24, 1 965 or 1'965.
struct WrittenNumber {
  double value = 0;
  char decimal_mark = 0;    ///< A point or a comma, if it has a fraction.
  char thousands_mark = 0;  ///< The same, if it can be nothing else.
  /// As in 1,965. Its `decimal_mark` may instead stand between thousands.
  bool is_ambiguous = false;
};

/// Nothing for text, and for a number that is not finite.
std::optional<WrittenNumber> read_number(std::string_view text);

/// Whether `text` is only digits, and marks of the kinds that stand between them.
bool looks_like_a_number(std::string_view text);

}  // namespace dtrain::formats
