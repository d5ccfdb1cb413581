#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace dtrain::launch {

/// One option of a command, for parsing, --help and completion.
struct Option {
  std::string name;  ///< Without the leading hyphens.
  char letter = '\0';
  std::string value_name;  ///< Empty for a switch.
  std::string help;
  std::string group = "Options";
};

struct Usage {
  static constexpr std::size_t kAnyNumber = SIZE_MAX;

  std::string description;
  std::string synopsis;
  std::string examples;
  std::pair<std::size_t, std::size_t> operands{0, 0};  ///< How many it takes, at least and at most.
};

struct Given {
  std::map<std::string, std::vector<std::string>> values;  ///< One for each time it was given.
  std::vector<std::string> operands;

  /// The last value of an option.
  std::optional<std::string> value(const std::string& name) const {
    return values.at(name).empty() ? std::nullopt : std::optional(values.at(name).back());
  }
};

/// Returns nothing if it printed the help instead. Throws InputError.
/// This is the only file that includes CLI11, which is slow to compile.
std::optional<Given> parse_options(const std::string& command, const Usage& usage,
                                   const std::vector<std::string>& arguments,
                                   const std::vector<Option>& options);

}  // namespace dtrain::launch
