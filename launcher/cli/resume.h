#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dtrain/config/load.h"
#include "launcher/cli/arguments.h"
#include "launcher/plan/job.h"

// What `--resume` takes from a run directory, and what a script's run leaves there for it.
namespace dtrain::launch {

/// The config as a run records it, which is without the credentials of its tracker.
std::string to_recorded_yaml(Config config);

struct ResumeArguments {
  std::vector<std::string> arguments;
  /// With `--resume DIR PROGRAM`, the config that holds the run's launch options.
  std::optional<fs::path> recorded_options;
  std::optional<fs::path> parent;  ///< The run that `--fork-from` takes its settings from.
};

/// `--resume DIR` needs no target: it stands for `--resume --run-dir DIR` and the run's own
/// command.yaml or config.yaml. Nor does `--fork-from RUN`. Throws InputError.
ResumeArguments expand_resume(const std::vector<std::string>& typed,
                              const std::vector<Option>& flags);

/// The request to run a script or program. `settings` win over `recorded_options`.
JobRequest request_for_program(const std::vector<std::string>& target,
                               const std::vector<config::Setting>& settings,
                               const std::optional<fs::path>& recorded_options);

/// The request that a run's command.yaml or config.yaml stands for. Throws InputError.
JobRequest request_for_recorded(const fs::path& file);

/// Takes from a trial's options all that would reach beyond its own folder.
void keep_to_itself(LaunchOptions& options);

inline bool is_for_one_machine(const LaunchOptions& options) {
  return !options.has_hosts() && (options.nnodes.empty() || options.nnodes == "1");
}

/// Goes to the directory in which the recorded command ran. Returns what to tell the user, if that
/// is not possible.
std::optional<std::string> enter_working_directory(const LaunchOptions& options);

}  // namespace dtrain::launch
