// Commands about a run that is going, or has ended.
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <thread>

#include "dtrain/error.h"
#include "dtrain/terminal.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/observe/control.h"
#include "launcher/observe/status.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

int run_status(const Given& given) {
  const RunDirectory run = open_run(given.operands[0]);
  const bool watches = given.has("watch");
  // Rates need two looks.
  for (std::optional<Survey> before = ask_for_survey(run);;) {
    if (before || watches) std::this_thread::sleep_for(watches ? 800ms : 400ms);
    const std::optional<Survey> now = ask_for_survey(run);
    const RunStatus status =
        assess(read_history(run, Detail::kWithSettings), before.value_or(Survey{}), now);
    const std::string_view clear = watches && can_redraw(STDOUT_FILENO) ? "\x1b[H\x1b[J" : "";
    const int failed = print(
        given.value("json") ? to_json_line(status)
                            : strf("{}{}", clear, to_table(status, wants_colour(STDOUT_FILENO))));
    if (failed != 0 || !watches || status.state != "running") return failed;
    before = now;
  }
}

int run_stop(const Given& given) {
  const RunDirectory run = open_run(given.operands[0]);
  const bool was_reached = ask_to_stop(run);
  const RunStatus status = assess(read_history(run), {}, std::nullopt);
  if (status.state == "running") {
    throw std::runtime_error(was_reached
                                 ? "the job's launcher is of another release; send it SIGTERM"
                                 : "the job's launcher is not on this machine; stop it there");
  }
  std::string text =
      strf("{}: {}{}\n", status.run, was_reached ? "" : "not running; it has ", status.state);
  if (std::error_code ignored; status.state == "stopped" && (fs::exists(run.config(), ignored) ||
                                                             fs::exists(run.command(), ignored)))
    text += strf("to go on: dtrain launch --resume {}\n", shell_quote(status.run));
  return print(text);
}

}  // namespace

Subcommand status_command() {
  return {
      .name = "status",
      .summary = "Show how a run and each of its ranks stand",
      .synopsis = "[--watch] [--json] RUN",
      .operands = {1, 1},
      .options = {{.name = "watch", .letter = 'w', .help = "Go on showing it until the job ends."},
                  {.name = "json", .help = "One JSON object per line."}},
      .examples = "\nExample:\n  dtrain status --watch \"$(dtrain launch --detach config.yaml)\"\n",
      .body = run_status};
}

Subcommand stop_command() {
  return {.name = "stop",
          .summary = "Save a run and stop it",
          .synopsis = "RUN",
          .operands = {1, 1},
          .examples =
              "\nThe ranks get SIGTERM and their --shutdown-timeout. It returns when the "
              "job has ended.\n",
          .body = run_stop};
}

}  // namespace dtrain::launch
