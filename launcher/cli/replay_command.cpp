// `dtrain replay`. The Python package does the work, in python/dtrain/replay/.
#include <algorithm>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/json.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/resume.h"
#include "launcher/mirror/source.h"
#include "launcher/observe/history.h"
#include "runtime/rank/environment.h"

namespace dtrain::launch {
namespace {

/// A copy of the run that the job may change. The checkpoints' files are links to the run's own.
class StandIn {
 public:
  explicit StandIn(const RunDirectory& run) {
    copy_tree(run.root(), run_dir(), {run.logs(), run.tracking()});
    fs::remove(run_dir() / "trainings.jsonl");
    const RunDirectory own(run_dir());
    const auto moved = [&](const fs::path& path) {
      const fs::path relative = path.lexically_relative(run.root().lexically_normal());
      return *relative.begin() == ".." ? path : (run_dir() / relative).lexically_normal();
    };
    for (const auto& [folder, metrics, is_default] : run.trainings()) {
      // A run without a name has its checkpoints where it was started.
      const bool is_outside = is_default && moved(folder) == folder;
      const fs::path place = is_outside ? run_dir() / folder.filename() : moved(folder);
      if (is_outside) copy_tree(folder, place, {});
      // The package stands in for a folder that the program names, and lists that itself.
      if (is_default) own.add_training({place, metrics == folder ? place : moved(metrics), true});
    }
  }

  const fs::path& folder() const { return folder_.path(); }
  fs::path run_dir() const { return folder() / "run"; }

 private:
  // A program may read its own small files again, but hardly its exported weights.
  static constexpr std::uintmax_t kMostCopiedBytes = 64 << 20;

  static void copy_tree(const fs::path& from, const fs::path& to,
                        const std::vector<fs::path>& left_out) {
    fs::create_directories(to);
    for (auto entry = fs::recursive_directory_iterator(from); entry != end(entry); ++entry) {
      const fs::path copy = to / entry->path().lexically_relative(from);
      if (std::ranges::count(left_out, entry->path()) > 0) {
        entry.disable_recursion_pending();
      } else if (entry->is_directory()) {
        fs::create_directory(copy);
      } else if (entry->path().parent_path().filename().native().starts_with("step-")) {
        fs::create_symlink(entry->path(), copy);
      } else if (entry->is_regular_file() && entry->file_size() < kMostCopiedBytes) {
        fs::copy_file(entry->path(), copy);
      }
    }
  }

  ScratchFolder folder_{"replay"};
};

RunHistory failed_run(const RunDirectory& run) {
  RunHistory history = read_history(run);
  const std::string name = in_quotes(shown_path(run.root()));
  if (history.state == "running")
    throw InputError(strf("{} is still running; replay it once it has ended", name));
  if (history.state != "failed")
    throw InputError(strf("{} has no failing step to replay: it has {}", name, history.state));
  if (run.trainings().empty()) {
    throw InputError(
        strf("{} cannot be replayed: that takes a Python program with a dtrain.Checkpointer, "
             "launched with --run-dir",
             name));
  }
  if (!history.failing_step)
    throw InputError(strf("{} did not fail in a step: {}", name, printable(history.root_cause)));
  return history;
}

JobRequest recorded_request(const RunDirectory& run) {
  const fs::path file = is_present(run.command()) ? run.command() : run.config();
  JobRequest request = request_for_recorded(file);
  if (!is_for_one_machine(request.options)) {
    throw InputError(
        "replay runs on this machine alone, and this run had several. Go on with --resume and "
        "--max-restarts 1, which replays a step that is not finite");
  }
  return request;
}

int run_replay(const Given& given) {
  const RunDirectory run = open_run(given.operands[0]);
  const RunHistory history = failed_run(run);
  const std::int64_t step = history.failing_step.value_or(0);
  JobRequest request = recorded_request(run);
  const StandIn stand_in(run);
  LaunchOptions& launch = request.options;
  launch.run_dir = stand_in.run_dir();
  launch.resume = true;
  keep_to_itself(launch);
  launch.learns_hang_timeout = request.is_run_unnamed = false;
  launch.hang_timeout.reset();
  launch.max_restarts = 0;
  launch.checks = CheckMode::kOff;
  launch.stdin_rank = history.failing_rank;
  launch.env[kReplayVariable] = to_text({{"until", step},
                                         {"cause", history.root_cause},
                                         {"rank", history.failing_rank},
                                         {"folder", stand_in.folder().native()},
                                         {"debugs", given.has("debug")}});
  warn(
      strf("replaying up to step {}, in a copy of the run. What the program itself writes outside "
           "DTRAIN_RUN_DIR is written for real",
           step));
  const int status = start_job(std::move(request));
  if (status == 0) warn(strf("the failure of step {} did not recur", step));
  return status;
}

}  // namespace

Subcommand replay_command() {
  return {.name = "replay",
          .summary = "Repeat the step in which a Python run has failed",
          .synopsis = "[--debug] RUN",
          .operands = {1, 1},
          .options = {{"debug", '\0', "", "Stop in Python's debugger where the step goes wrong."}},
          .examples = R"(
It changes none of the run's files. The exit status is 0 if the step passes this time.

Example:
  dtrain replay --debug runs/train-20260101-120000
)",
          .body = run_replay};
}

}  // namespace dtrain::launch
