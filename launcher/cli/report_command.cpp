#include <algorithm>
#include <cstdlib>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/observe/report.h"

namespace dtrain::launch {
namespace {

void add_parents(std::vector<RunHistory>& runs) {
  for (std::size_t at = 0; at < runs.size(); ++at) {
    const std::string parent = runs[at].parent;
    std::error_code ignored;
    const auto is_it = [&](const RunHistory& one) {
      return fs::equivalent(one.name, parent, ignored);
    };
    if (!parent.empty() && fs::is_directory(parent, ignored) && std::ranges::none_of(runs, is_it))
      runs.push_back(read_history(RunDirectory(parent), Detail::kWithMetrics));
  }
}

int run_report(const Given& given) {
  std::vector<RunHistory> runs;
  fs::path last_run;
  for (const std::string& name : given.operands) {
    try {
      runs.push_back(read_history(open_run(name), Detail::kWithMetrics));
      last_run = name;
    } catch (const InputError&) {
      if (given.operands.size() == 1) throw;
      warn(strf("skipping {}, which holds no run", in_quotes(name)));
    } catch (const std::system_error& error) {
      if (given.operands.size() == 1) throw;
      warn(strf("skipping {}: {}", in_quotes(name), error.what()));
    }
  }
  if (runs.empty())
    throw InputError("none of these holds a run that you can read; `dtrain list` shows your runs");
  const fs::path output =
      given.value("output").value_or((runs.size() == 1 ? last_run : fs::path()) / "report.html");
  add_parents(runs);
  if (output == "-") return print(render_report(runs));
  replace_file(output, render_report(runs), Durability::kProcessCrash);
  return print(printable(output.native()) + '\n');
}

}  // namespace

Subcommand report_command() {
  return {
      .name = "report",
      .summary = "Write one HTML page about one or more runs",
      .synopsis = "[--output FILE] RUN [RUN...]",
      .operands = {1, Subcommand::kAnyNumber},
      .options =
          {{"output", 'o', "FILE",
            "By default report.html, in the run's directory if there is one run; - is stdout."}},
      .examples = "\nExample:\n  dtrain report --output sweep.html runs/fashion-*\n",
      .body = run_report};
}

}  // namespace dtrain::launch
