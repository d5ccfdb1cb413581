// `dtrain verify`. The probe does the work, in launcher/python/_dtrain/verify/.
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/files.h"
#include "dtrain/json.h"
#include "dtrain/text.h"
#include "launcher/cli/arguments.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/resume.h"
#include "launcher/mirror/source.h"

namespace dtrain::launch {
namespace {

constexpr int kCannotTell = 2;
constexpr int kFewestSteps = 4;

void refuse_what_cannot_be_verified(const LaunchOptions& options) {
  if (options.resume)
    throw InputError("verify begins a run of its own and touches no other; leave --resume out");
  if (options.no_probe) throw InputError("verify needs the probe; leave --no-probe out");
  if (!is_for_one_machine(options))
    throw InputError("verify runs on this machine alone; leave the other nodes out");
}

int conclude(ScratchFolder& folder, int job_status) {
  const Json verdict = Json::parse(
      try_read_file(folder.path() / "verdict.json", 1 << 20)
          .value_or(
              R"({"status": 2, "message": "cannot tell: no PyTorch optimizer took a step"})"));
  const int status = verdict.at("status");
  std::string text;
  for (const std::string& line : split(verdict.at("message").get<std::string>(), '\n'))
    text += printable(line) + "\n";
  if (status == kCannotTell && job_status != 0) {
    text += strf("  The job ended with status {}, and its logs are in {}\n", job_status,
                 in_quotes(shown_path(folder.keep() / "run")));
  }
  print(text);
  return status;
}

int run_verify(const Subcommand& command, const std::vector<std::string>& arguments) {
  const auto [ours, target] = split_arguments(arguments, with_help(command.options));
  const auto given = command.parse(ours);
  if (!given) return EXIT_SUCCESS;
  if (target.empty() || names_a_config(target[0]))
    throw given->misuse("name the Python program to verify");
  const std::int64_t steps = given->number("steps", kFewestSteps).value_or(10);
  JobRequest request =
      request_for_program(target, launch_settings(launch_command().options, *given), {});
  LaunchOptions& launch = request.options;
  refuse_what_cannot_be_verified(launch);
  if (launch.dry_run) return start_job(std::move(request));

  warn(
      "verify runs the program, kills a rank, and runs it again. What the program itself writes, "
      "such as its own checkpoints, is written for real. dtrain's own files go to a new folder");
  // It is beside the program's files, where there is room for a checkpoint.
  ScratchFolder folder("verify", fs::current_path());
  launch.run_dir = folder.path() / "run";
  keep_to_itself(launch);
  request.is_run_unnamed = false;
  launch.max_restarts = 2;
  launch.max_backoff = 0;
  launch.env["DTRAIN_VERIFY"] = strf("{}:{}", steps, folder.path().native());
  try {
    return conclude(folder, start_job(std::move(request)));
  } catch (const std::exception& error) {
    // Any other status would be a verdict.
    throw InputError(error.what());
  }
}

}  // namespace

Subcommand verify_command() {
  std::vector<Option> options = launch_command().options;
  options.insert(options.begin(),
                 {"steps", '\0', "N",
                  "Kill after this many steps, or later if the program has not saved three steps "
                  "before. Default: 10"});
  return {.name = "verify",
          .summary = "Find out whether a Python program resumes exactly",
          .synopsis = "[options] SCRIPT.py | -m MODULE [arguments]",
          .options = options,
          .description =
              "Find out whether a Python program resumes exactly: run some steps, kill a rank, and "
              "compare the steps that are repeated.",
          .examples = R"(
The exit status is 0 if it resumes exactly, 1 if it does not, and 2 if dtrain cannot tell.

Examples:
  dtrain verify --nproc-per-node 2 train.py --lr 0.1
  dtrain verify --steps 200 train.py --output-dir scratch --save-every 50
)",
          .body = run_verify};
}

}  // namespace dtrain::launch
