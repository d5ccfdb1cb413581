#include <cstdlib>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/observe/history.h"
#include "launcher/observe/log_printer.h"

namespace dtrain::launch {
namespace {

LogChoice choice_in(const Given& given) {
  LogChoice choice{.follows = given.has("follow")};
  choice.ranks = given.ranks();
  choice.attempt = given.number("attempt", 0);
  choice.last_lines = given.number("tail", 0);
  const std::string wanted = given.value("stream").value_or("both");
  for (const Stream stream : kStreams) {
    if (wanted == "both" || wanted == name_of(stream)) choice.streams.push_back(stream);
  }
  if (choice.streams.empty())
    throw InputError("--stream takes stdout, stderr or both, not " + in_quotes(wanted));
  return choice;
}

int run_logs(const Given& given) {
  const LogChoice choice = choice_in(given);
  const fs::path path = given.operands[0];
  // On a host that shares no file system with the coordinator, a run has only its name and its
  // logs.
  std::error_code ignored;
  const bool is_guest = !path.empty() && fs::exists(RunDirectory(path).id(), ignored);
  const RunDirectory run = is_guest ? RunDirectory(path) : open_run(path);
  raise_descriptor_limit();
  try {
    return print_logs(run, choice, warn) ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::system_error& error) {
    // The reader, such as `head`, has all that it wants.
    if (error.code() == std::errc::broken_pipe) return EXIT_SUCCESS;
    throw;
  }
}

}  // namespace

Subcommand logs_command() {
  return {.name = "logs",
          .summary = "Print what a run's ranks have written",
          .synopsis = "[options] RUN",
          .operands = {1, 1},
          .options = {{"rank", 'r', "N,...", "Only these ranks. It may be repeated."},
                      {"attempt", 'a', "N", "This attempt, counted from 0, and not the latest."},
                      {"stream", 's', "NAME", "stdout, stderr or both, which is the default."},
                      {"tail", 'n', "N", "Only the last N lines of each log."},
                      {"follow", 'f', "", "Go on printing, through restarts, until the job ends."}},
          .examples =
              "\nExamples:\n  dtrain logs --follow --tail 10 runs/NAME\n"
              "  dtrain logs --rank 3 --attempt 0 --stream stderr runs/NAME\n",
          .body = run_logs};
}

}  // namespace dtrain::launch
