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

namespace dtrain::launch {
namespace {

constexpr int kCannotTell = 2;
constexpr int kFewestSteps = 4;

Usage verify_usage() {
  return {.description =
              "Find out whether a Python program resumes exactly: run some steps, kill a rank, and "
              "compare the steps that are repeated.",
          .synopsis = "Usage: dtrain verify [options] SCRIPT.py | -m MODULE [arguments]",
          .examples = R"(
The exit status is 0 if it resumes exactly, 1 if it does not, and 2 if dtrain cannot tell.

Examples:
  dtrain verify --nproc-per-node 2 train.py --lr 0.1
  dtrain verify --steps 200 train.py --output-dir scratch --save-every 50
)"};
}

std::vector<Option> verify_options() {
  std::vector<Option> options = launch_command().options;
  options.insert(options.begin(),
                 {"steps", '\0', "N",
                  "Kill after this many steps, or later if the program has not saved three steps "
                  "before. Default: 10"});
  return options;
}

std::int64_t steps_in(const Given& given) {
  const std::string text = given.value("steps").value_or("10");
  const std::int64_t steps = to_integer(text).value_or(0);
  if (steps < kFewestSteps) {
    throw InputError(strf("--steps must be a whole number of at least {}, not {}", kFewestSteps,
                          in_quotes(text)));
  }
  return steps;
}

void refuse_what_cannot_be_verified(const LaunchOptions& options) {
  if (options.resume)
    throw InputError("verify begins a run of its own and touches no other; leave --resume out");
  if (options.no_probe) throw InputError("verify needs the probe; leave --no-probe out");
  if (options.has_hosts() || !(options.nnodes.empty() || options.nnodes == "1"))
    throw InputError("verify runs on this machine alone; leave the other nodes out");
}

/// It is beside the program's files, where there is room for a checkpoint.
fs::path make_folder() {
  std::string name = fs::absolute("dtrain-verify-XXXXXX");
  if (::mkdtemp(name.data()) == nullptr) {
    throw InputError(strf("verify cannot make its folder in {}: {}",
                          in_quotes(fs::current_path().native()),
                          std::generic_category().message(errno)));
  }
  return name;
}

int conclude(const fs::path& folder, int job_status) {
  const Json verdict = Json::parse(
      try_read_file(folder / "verdict.json", 1 << 20)
          .value_or(
              R"({"status": 2, "message": "cannot tell: no PyTorch optimizer took a step"})"));
  const int status = verdict.at("status");
  std::string text;
  for (const std::string& line : split(verdict.at("message").get<std::string>(), '\n'))
    text += printable(line) + "\n";
  if (status == kCannotTell && job_status != 0) {
    text += strf("  The job ended with status {}, and its logs are in {}\n", job_status,
                 in_quotes(shown_path(folder / "run")));
  } else {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }
  print(text);
  return status;
}

int run_verify(const std::vector<std::string>& arguments) {
  const std::vector<Option> options = verify_options();
  std::vector<Flag> flags{{"help", false, 'h'}};
  for (const Option& option : options)
    flags.push_back({option.name, !option.value_name.empty(), option.letter});
  const auto [ours, target] = split_arguments(arguments, flags);
  const auto given = parse_options("verify", verify_usage(), ours, options);
  if (!given) return EXIT_SUCCESS;
  if (target.empty() || names_a_config(target[0]))
    throw InputError("name the Python program to verify\n" + verify_usage().synopsis);
  const std::int64_t steps = steps_in(*given);
  JobRequest request =
      request_for_program(target, launch_settings(launch_command().options, *given), {});
  LaunchOptions& launch = request.options;
  refuse_what_cannot_be_verified(launch);
  if (launch.dry_run) return start_job(std::move(request));

  warn(
      "verify runs the program, kills a rank, and runs it again. What the program itself writes, "
      "such as its own checkpoints, is written for real. dtrain's own files go to a new folder");
  const fs::path folder = make_folder();
  launch.run_dir = folder / "run";
  keep_to_itself(launch);
  request.is_run_unnamed = false;
  launch.max_restarts = 2;
  launch.max_backoff = 0;
  launch.env["DTRAIN_VERIFY"] = strf("{}:{}", steps, folder.native());
  try {
    return conclude(folder, start_job(std::move(request)));
  } catch (const std::exception& error) {
    // Any other status would be a verdict.
    std::error_code ignored;
    fs::remove_all(folder, ignored);
    throw InputError(error.what());
  }
}

}  // namespace

Subcommand verify_command() {
  return {"verify", "Find out whether a Python program resumes exactly", verify_options(),
          run_verify};
}

}  // namespace dtrain::launch
