#pragma once

#include <functional>
#include <string>
#include <vector>

namespace dtrain::launch {

/// One option of a command, for parsing, --help and completion.
struct Option {
  std::string name;  ///< With hyphens, without the leading two.
  char letter = '\0';
  std::string value_name;  ///< Empty for a switch.
  std::string help;
  std::string group = "Options";

  bool takes_value() const { return !value_name.empty(); }
};

/// The arguments of `dtrain launch`, sorted into ours and the target's.
struct SplitArguments {
  std::vector<std::string> options;  ///< `--name` and then its value if it takes one.
  std::vector<std::string> target;  ///< A config and its overrides, or a program and its arguments.
};

bool names_a_config(const std::string& target);

/// Rewrites `--resume DIR` and `--resume=DIR`, before the target, as `--resume --run-dir DIR`. A
/// bare `--resume` is followed by a flag, a config, or a word that `is_program` knows.
std::vector<std::string> spell_out_resume(
    std::vector<std::string> arguments, const std::vector<Option>& flags,
    const std::function<bool(const std::string&)>& is_program);

/// Finds the target, and spells each flag before it in full. As in torchrun, a flag may have
/// underscores or be cut to a unique prefix. Everything after a program belongs to that program;
/// after a config, flags are still ours. Throws InputError.
SplitArguments split_arguments(const std::vector<std::string>& arguments,
                               const std::vector<Option>& flags);

}  // namespace dtrain::launch
