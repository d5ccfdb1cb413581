#include <cstdlib>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/observe/history.h"
#include "launcher/observe/log_printer.h"

namespace dtrain::launch {
namespace {

std::int64_t count_in(const std::string& text, std::string_view flag) {
  const auto number = to_integer(trim(text));
  if (!number || *number < 0)
    throw InputError(strf("{} takes a whole number from 0 up, not {}", flag, in_quotes(text)));
  return *number;
}

LogChoice choice_in(const Given& given) {
  LogChoice choice{.follows = given.value("follow").has_value()};
  for (const std::string& list : given.values.at("rank")) {
    for (const std::string& rank : list.empty() ? std::vector{list} : split(list, ','))
      choice.ranks.insert(count_in(rank, "--rank"));
  }
  if (const auto attempt = given.value("attempt")) choice.attempt = count_in(*attempt, "--attempt");
  if (const auto lines = given.value("tail")) choice.last_lines = count_in(*lines, "--tail");
  const std::string wanted = given.value("stream").value_or("both");
  for (const Stream stream : kStreams) {
    if (wanted == "both" || wanted == name_of(stream)) choice.streams.push_back(stream);
  }
  if (choice.streams.empty())
    throw InputError("--stream takes stdout, stderr or both, not " + in_quotes(wanted));
  return choice;
}

int run_logs(const std::vector<std::string>& arguments) {
  const Usage usage{.description = logs_command().summary,
                    .synopsis = "Usage: dtrain logs [options] RUN",
                    .examples =
                        "\nExamples:\n  dtrain logs --follow --tail 10 runs/NAME\n"
                        "  dtrain logs --rank 3 --attempt 0 --stream stderr runs/NAME\n",
                    .operands = {1, 1}};
  const auto given = parse_options("logs", usage, arguments, logs_command().options);
  if (!given) return EXIT_SUCCESS;
  const LogChoice choice = choice_in(*given);
  const fs::path path = given->operands[0];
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
  return {"logs",
          "Print what a run's ranks have written",
          {{"rank", 'r', "N,...", "Only these ranks. It may be repeated."},
           {"attempt", 'a', "N", "This attempt, counted from 0, and not the latest."},
           {"stream", 's', "NAME", "stdout, stderr or both, which is the default."},
           {"tail", 'n', "N", "Only the last N lines of each log."},
           {"follow", 'f', "", "Go on printing, through restarts, until the job ends."}},
          run_logs};
}

}  // namespace dtrain::launch
