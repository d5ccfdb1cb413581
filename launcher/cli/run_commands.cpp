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

int run_status(const std::vector<std::string>& arguments) {
  const Usage usage{
      .description = status_command().summary,
      .synopsis = "Usage: dtrain status [--watch] [--json] RUN",
      .examples = "\nExample:\n  dtrain status --watch \"$(dtrain launch --detach config.yaml)\"\n",
      .operands = {1, 1}};
  const auto given = parse_options("status", usage, arguments, status_command().options);
  if (!given) return EXIT_SUCCESS;
  const RunDirectory run = open_run(given->operands[0]);
  const bool watches = given->value("watch").has_value();
  // Rates need two looks.
  for (std::optional<Survey> before = ask_for_survey(run);;) {
    if (before || watches) std::this_thread::sleep_for(watches ? 800ms : 400ms);
    const std::optional<Survey> now = ask_for_survey(run);
    const RunStatus status =
        assess(read_history(run, Detail::kWithSettings), before.value_or(Survey{}), now);
    const std::string_view clear = watches && can_redraw(STDOUT_FILENO) ? "\x1b[H\x1b[J" : "";
    const int failed = print(
        given->value("json") ? to_json_line(status)
                             : strf("{}{}", clear, to_table(status, wants_colour(STDOUT_FILENO))));
    if (failed != 0 || !watches || status.state != "running") return failed;
    before = now;
  }
}

int run_stop(const std::vector<std::string>& arguments) {
  const Usage usage{.description = stop_command().summary,
                    .synopsis = "Usage: dtrain stop RUN",
                    .examples =
                        "\nThe ranks get SIGTERM and their --shutdown-timeout. It returns when the "
                        "job has ended.\n",
                    .operands = {1, 1}};
  const auto given = parse_options("stop", usage, arguments, {});
  if (!given) return EXIT_SUCCESS;
  const RunDirectory run = open_run(given->operands[0]);
  const bool was_reached = ask_to_stop(run);
  const RunStatus status = assess(read_history(run), {}, std::nullopt);
  if (!was_reached && status.state == "running")
    throw std::runtime_error("the job's launcher is not on this machine; stop it there");
  std::string text =
      strf("{}: {}{}\n", status.run, was_reached ? "" : "not running; it has ", status.state);
  if (std::error_code ignored; status.state == "stopped" && (fs::exists(run.config(), ignored) ||
                                                             fs::exists(run.command(), ignored)))
    text += strf("to go on: dtrain launch --resume {}\n", shell_quote(status.run));
  return print(text);
}

}  // namespace

Subcommand status_command() {
  return {"status",
          "Show how a run and each of its ranks stand",
          {{.name = "watch", .letter = 'w', .help = "Go on showing it until the job ends."},
           {.name = "json", .help = "One JSON object per line."}},
          run_status};
}

Subcommand stop_command() { return {"stop", "Save a run and stop it", {}, run_stop}; }

}  // namespace dtrain::launch
