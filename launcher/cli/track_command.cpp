#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/observe/history.h"
#include "launcher/track/sender.h"

namespace dtrain::launch {
namespace {

int run_track(const Given& given) {
  const std::string tracker = to_lower(given.operands[1]);
  if (std::ranges::count(kTrackerNames, tracker) == 0)
    throw given.misuse("there is no tracker " + in_quotes(given.operands[1]));
  const RunDirectory run = open_run(given.operands[0]);
  if (run.is_in_use()) warn("the job is running, and is followed to its end");
  return send_run(run, {.tracker = tracker, .say = warn, .sends_weights = given.has("weights")})
             ? EXIT_SUCCESS
             : EXIT_FAILURE;
}

}  // namespace

Subcommand track_command() {
  return {.name = "track",
          .summary = "Send a run to MLflow, ClearML or W&B",
          .synopsis = "[--weights] RUN mlflow|clearml|wandb",
          .operands = {2, 2},
          .options = {{.name = "weights", .help = "Upload the final weights too."}},
          .description = "Send a run's config, metrics, restarts and verdict to a tracker.",
          .examples = R"(
The tracker's own variables and files say where it is and who you are. What has been sent is not sent
again, and a job that is running is followed to its end.

Example:
  MLFLOW_TRACKING_URI=http://localhost:5000 dtrain track runs/fashion-20260101-120000 mlflow
)",
          .body = run_track};
}

int run_tracker(const std::vector<std::string>& arguments) {
  if (arguments.size() != 3)
    throw InputError("`dtrain tracker` is for dtrain launch to start; use `dtrain track`");
  return send_run(RunDirectory(arguments[0]),
                  {arguments[1], STDIN_FILENO, warn, arguments[2] == "weights"})
             ? EXIT_SUCCESS
             : EXIT_FAILURE;
}

}  // namespace dtrain::launch
