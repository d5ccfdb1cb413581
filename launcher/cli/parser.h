#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "dtrain/error.h"
#include "launcher/cli/arguments.h"

namespace dtrain::launch {

/// A command's arguments. Its methods throw InputError.
struct Given {
  std::map<std::string, std::vector<std::string>> values;  ///< One for each time it was given.
  std::vector<std::string> operands;
  std::string usage;

  bool has(const std::string& name) const { return !values.at(name).empty(); }
  /// The last value of an option.
  std::optional<std::string> value(const std::string& name) const {
    return has(name) ? std::optional(values.at(name).back()) : std::nullopt;
  }
  std::optional<std::int64_t> number(const std::string& name, std::int64_t least,
                                     std::int64_t most = INT64_MAX) const;
  /// All that `--rank` lists.
  std::set<std::int64_t> ranks() const;

  /// A complaint that ends with how the command is used.
  InputError misuse(const std::string& problem) const { return InputError(problem + "\n" + usage); }
};

struct Subcommand {
  static constexpr std::size_t kAnyNumber = SIZE_MAX;
  using Arguments = std::vector<std::string>;

  std::string name;
  std::string summary;
  std::string synopsis;                                ///< What follows its name.
  std::pair<std::size_t, std::size_t> operands{0, 0};  ///< How many, at least and at most.
  std::vector<Option> options;
  std::string description;  ///< If `--help` has more to say than the summary.
  std::string examples;
  /// Returns the exit status. A command that is followed by a program's own arguments must find
  /// where those begin, and so takes them all as they are.
  std::variant<int (*)(const Given&), int (*)(const Subcommand&, const Arguments&)> body;

  /// Returns nothing if it printed the help instead. Both throw InputError.
  std::optional<Given> parse(const Arguments& arguments) const;
  int run(const Arguments& arguments) const;
};

}  // namespace dtrain::launch
