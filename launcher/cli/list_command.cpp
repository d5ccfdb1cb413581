#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "dtrain/clock.h"
#include "dtrain/error.h"
#include "dtrain/terminal.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/observe/find_runs.h"
#include "launcher/observe/listing.h"

namespace dtrain::launch {
namespace {

/// Each run once, however many paths lead to it.
std::set<fs::path> find_runs(std::vector<std::string> folders) {
  std::set<fs::path> runs;
  std::error_code ignored;
  const auto add = [&](const std::vector<fs::path>& found) {
    for (const fs::path& path : found) {
      const fs::path real = fs::canonical(path, ignored);
      runs.insert(real.empty() ? path : real);
    }
  };
  const auto is_folder = [&](const std::string& name) { return fs::is_directory(name, ignored); };
  if (folders.empty()) {
    add(temporary_runs());
    add(running_runs());
    if (is_folder("runs")) folders.emplace_back("runs");
  } else if (std::ranges::none_of(folders, is_folder)) {
    throw InputError(strf("{} is not a directory; name a run, or a folder of runs such as runs",
                          in_quotes(folders[0])));
  }
  for (const std::string& folder : folders) {
    try {
      add(runs_in(fs::canonical(folder)));
    } catch (const std::system_error& error) {
      warn(strf("skipping {}: {}", in_quotes(folder), error.code().message()));
    }
  }
  return runs;
}

int run_list(const Given& given) {
  std::vector<RunHistory> runs;
  for (const fs::path& path : find_runs(given.operands)) {
    try {
      runs.push_back(read_history(RunDirectory(path), Detail::kWithSettings));
    } catch (const std::system_error& error) {
      warn(strf("skipping {}: {}", in_quotes(shown_path(path)), error.code().message()));
    }
  }
  std::ranges::stable_sort(runs, {}, &RunHistory::began);
  const double now = epoch_seconds();
  if (given.value("json")) return print(list_as_json_lines(runs, now));
  if (!runs.empty()) return print(list_as_table(runs, now, wants_colour(STDOUT_FILENO)));
  warn("no runs were found");
  return EXIT_SUCCESS;
}

}  // namespace

Subcommand list_command() {
  return {.name = "list",
          .summary = "List runs, and the jobs that are running",
          .synopsis = "[--json] [DIR...]",
          .operands = {0, Subcommand::kAnyNumber},
          .options = {{.name = "json", .help = "One JSON object per run."}},
          .examples =
              "\nA DIR is a run or a folder of runs. Without one, it lists the runs in "
              "./runs, your\ntemporary ones, and your jobs that are running on this machine.\n",
          .body = run_list};
}

}  // namespace dtrain::launch
