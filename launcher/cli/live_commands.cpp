// Commands that look into the ranks of a running job.
#include <algorithm>
#include <cstdlib>
#include <set>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/observe/history.h"
#include "launcher/observe/stack_groups.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {
namespace {

[[noreturn]] void refuse_unreachable(const RunDirectory& run) {
  const RunHistory history = read_history(run);
  throw std::runtime_error(history.state == "running"
                               ? "the job's launcher is not on this machine; run this there"
                               : strf("{} is not running; it has {}", history.name, history.state));
}

int run_stacks(const Given& given) {
  const RunDirectory run = open_run(given.operands[0]);
  const std::optional<Survey> survey = ask_for_survey(run, Depth::kStacks);
  if (!survey) refuse_unreachable(run);
  std::vector<int> running;
  for (const auto& [number, rank] : read_history(run).ranks) {
    if (!rank.exit_code) running.push_back(static_cast<int>(number));
  }
  if (survey->attempt < 0 && running.empty())
    throw std::runtime_error(
        "the job has no ranks just now; it is waiting for nodes or restarting");
  return print(describe_stacks(*survey, running, given.has("all")));
}

/// Where the user finds the trace.
std::string deliver(const RankProfiled& profile, const std::optional<std::string>& folder) {
  if (std::error_code ignored; !fs::exists(profile.file, ignored))
    return printable(profile.host + ":" + profile.file);
  if (!folder) return shown_path(profile.file);
  const fs::path copy = fs::path(*folder) / strf("rank_{}_{}", profile.rank,
                                                 fs::path(profile.file).filename().native());
  fs::copy_file(profile.file, copy, fs::copy_options::overwrite_existing);
  return printable(copy.native());
}

int run_profile(const Given& given) {
  constexpr std::int64_t kMost = 1'000'000;
  const std::set<std::int64_t> chosen = given.ranks();
  const ProfileRequest request{
      given.number("steps", 1, kMost).value_or(5),
      {chosen.begin(), chosen.end()},
      static_cast<double>(given.number("timeout", 1, kMost).value_or(120))};
  const RunDirectory run = open_run(given.operands[0]);
  const std::optional<std::string> folder = given.value("output");
  if (std::error_code error; folder && (fs::create_directories(*folder, error), error))
    throw InputError(strf("--output: cannot create {}: {}", in_quotes(*folder), error.message()));
  std::optional<Profiles> profiles = ask_for_profiles(run, request);
  if (!profiles) refuse_unreachable(run);
  if (profiles->world_size == 0) throw std::runtime_error("the job has no ranks just now");
  if (!request.ranks.empty() && request.ranks.back() >= profiles->world_size) {
    throw InputError(strf("--rank is {}, but the last rank is {}", request.ranks.back(),
                          profiles->world_size - 1));
  }

  std::map<int, std::string> problems;
  for (int rank = 0; rank < profiles->world_size; ++rank) {
    if (request.ranks.empty() || std::ranges::binary_search(request.ranks, rank)) {
      problems[rank] =
          strf("it did not make {} before the attempt ended or {} had passed (--timeout)",
               count_of(request.steps + 1, "optimizer step"), format_seconds(request.patience));
    }
  }
  std::ranges::sort(profiles->ranks, {}, &RankProfiled::rank);
  int status = EXIT_SUCCESS;
  for (const RankProfiled& profile : profiles->ranks) {
    problems[profile.rank] = printable(profile.problem);
    if (profile.problem.empty()) status |= print(deliver(profile, folder) + '\n');
  }
  std::map<std::string, std::vector<int>> ranks_by_problem;
  for (const auto& [rank, problem] : problems) {
    if (!problem.empty()) ranks_by_problem[problem].push_back(rank);
  }
  std::vector<std::string> lines;
  lines.reserve(ranks_by_problem.size());
  for (const auto& [problem, ranks] : ranks_by_problem)
    lines.push_back(strf("no profile of {}: {}", describe_ranks(ranks), problem));
  if (!lines.empty()) throw std::runtime_error(join(lines, "\n"));
  return status;
}

}  // namespace

Subcommand stacks_command() {
  return {.name = "stacks",
          .summary = "Show where each rank of a running job is",
          .synopsis = "[--all] RUN",
          .operands = {1, 1},
          .options = {{.name = "all",
                       .letter = 'a',
                       .help = "Also other threads, and all DataLoader workers."}},
          .examples = "\nThe innermost frame comes first. The job goes on undisturbed.\n",
          .body = run_stacks};
}

Subcommand profile_command() {
  return {
      .name = "profile",
      .summary = "Trace a few steps of a running Python job",
      .synopsis = "[--steps N] [--rank RANK,...] [--output DIR] RUN",
      .operands = {1, 1},
      .options = {{"steps", 'n', "N", "How many optimizer steps; by default 5."},
                  {"rank", 'r', "RANK,...", "Only these ranks."},
                  {"output", 'o', "DIR", "Copy the traces from the ranks' logs to this folder."},
                  {"timeout", '\0', "SECONDS", "How long to wait for the steps; by default 120."}},
      .examples = "\nIt prints a trace file for each rank, which Perfetto opens.\n",
      .body = run_profile};
}

}  // namespace dtrain::launch
