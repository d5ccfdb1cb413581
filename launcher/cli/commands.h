#pragma once

#include <span>
#include <string>
#include <vector>

#include "dtrain/config/load.h"
#include "launcher/cli/parser.h"
#include "launcher/plan/job.h"

namespace dtrain::launch {

/// All that `dtrain --help` lists.
std::span<Subcommand (*const)()> subcommands();

Subcommand launch_command();
Subcommand verify_command();
Subcommand replay_command();
Subcommand checkpoints_command();
Subcommand export_command();
Subcommand evaluate_command();
Subcommand predict_command();
Subcommand status_command();
Subcommand stacks_command();
Subcommand profile_command();
Subcommand stop_command();
Subcommand report_command();
Subcommand track_command();
Subcommand list_command();
Subcommand logs_command();
Subcommand doctor_command();
Subcommand store_command();
Subcommand schema_command();
Subcommand completion_command();

/// What the given launch `options`, and their variables, set.
std::vector<config::Setting> launch_settings(const std::vector<Option>& options,
                                             const Given& given);

/// Runs the job to its end, or does what its options ask instead. Returns the exit status.
int start_job(JobRequest request);

/// Those of a command's options that are to be told from its target, as `split_arguments` does.
std::vector<Option> with_help(std::vector<Option> options);

/// What `dtrain doctor` starts as each rank.
int run_doctors_rank();

/// What `dtrain launch` starts on each host.
int run_agent();

/// What `dtrain launch --track` starts beside the job.
int run_tracker(const std::vector<std::string>& arguments);

/// Prints the completion script for `shell`. Throws InputError.
int print_completion(const std::string& shell);

/// Writes to stdout, and returns an exit status that says whether that worked.
int print(std::string_view text);

/// Writes a line of dtrain's own to stderr.
void warn(std::string_view message);

}  // namespace dtrain::launch
