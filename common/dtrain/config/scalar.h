#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// Scalars as people write them, whatever the locale.
namespace dtrain::config {

/// Decimal, so `010` is ten. Also `+5`, `1_000`, `1e3` and `3.0`.
std::optional<std::int64_t> parse_integer(std::string_view text);

/// Finite numbers such as `1e-3`, `.5` and `1_000.5`.
std::optional<double> parse_number(std::string_view text);

/// true/false, yes/no, on/off and 1/0, in any letter case.
std::optional<bool> parse_boolean(std::string_view text);

/// The shortest text that reads back as `value`, with the point that YAML 1.1 readers need.
std::string format_number(double value);

}  // namespace dtrain::config
