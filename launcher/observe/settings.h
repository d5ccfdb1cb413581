#pragma once

#include <string>
#include <utility>
#include <vector>

namespace dtrain::launch {

/// How a run was launched, in a form that others may see.
struct RunSettings {
  /// Names and values, in the order in which they were given.
  using Values = std::vector<std::pair<std::string, std::string>>;

  std::string name;
  std::string command;  ///< As a shell would take it. It is empty for the built-in worker.
  Values keys;          ///< Of the config, but for those that say nothing of what was run.
  Values arguments;     ///< Of the command.
  std::string config;   ///< YAML, without the launch options.
  std::string log_dir;
  bool is_private = false;           ///< Only the run's owner can read them.
  std::vector<std::string> secrets;  ///< What was masked, to be kept out of other text too.
};

/// `yaml` is a run's config.yaml or command.yaml. Damaged parts are left out.
RunSettings parse_settings(const std::string& yaml);

struct Difference {
  std::string setting;
  std::vector<std::string> values;  ///< By run. A run that lacks the setting has an empty one.
};

/// A key differs only between runs that have it, and an argument between runs that have a command.
std::vector<Difference> find_differences(const std::vector<RunSettings>& runs);

}  // namespace dtrain::launch
