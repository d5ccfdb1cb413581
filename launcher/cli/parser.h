#pragma once

#include <string>
#include <vector>

namespace dtrain::launch {

/// One option of a command, for parsing and for --help.
struct Option {
  std::string name;  ///< Without the leading hyphens.
  char letter = '\0';
  std::string value_name;  ///< Empty for a switch.
  std::string help;
  std::string group;
  std::vector<std::string> values;  ///< Filled in: one for each time it was given.
};

struct Usage {
  std::string description;
  std::string synopsis;
  std::string examples;
};

/// Fills in the options' values. Returns false if it printed the help instead. Throws InputError.
/// This is the only file that includes CLI11, which is slow to compile.
bool parse_options(const std::string& command, const Usage& usage,
                   const std::vector<std::string>& arguments, std::vector<Option>& options);

}  // namespace dtrain::launch
