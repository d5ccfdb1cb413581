#pragma once

#include <string>
#include <vector>

#include "dtrain/config/config.h"
#include "dtrain/config/document.h"

namespace dtrain {
namespace config {

/// One value from outside the file: an override, a flag or a variable.
struct Setting {
  std::string key;
  Node value;
  std::string origin;  ///< Stands in messages where `file:line` would.
};

/// Reads `key=value`, where the value is YAML. Throws InputError.
Setting parse_override(const std::string& argument);

}  // namespace config

/// Reads a config and applies `settings` over it in order. Throws one InputError that lists every
/// problem, each with its place.
Config load_config(const fs::path& file, const std::vector<config::Setting>& settings = {});

/// The config that a run saved in `file`, without its launch options. The files that it names need
/// not exist any more.
Config load_saved_config(const std::string& yaml, const fs::path& file,
                         const std::vector<config::Setting>& settings = {});

/// As load_config, for a job without a config file.
LaunchOptions load_launch_options(const std::vector<config::Setting>& settings);

/// The config with every default filled in. Launching it repeats the run in a new directory.
std::string to_yaml(Config config);

/// Writes such a config. A command's arguments and the values of `--env` may be secrets, so only
/// its owner can read a file that has either. Throws std::system_error.
void write_config(const fs::path& file, const std::string& yaml, Durability durability);

}  // namespace dtrain
