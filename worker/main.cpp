// dtrain-worker: one rank of a training job that a config describes.
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <optional>

#include "dtrain/checkpoint/checkpointer.h"
#include "dtrain/config/load.h"
#include "dtrain/config/resume.h"
#include "dtrain/error.h"
#include "dtrain/log/logger.h"
#include "dtrain/run_directory.h"
#include "dtrain/runtime/crash_handler.h"
#include "dtrain/runtime/fork.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/runtime/rank_main.h"
#include "dtrain/text.h"
#include "dtrain/train/trainer.h"
#include "probe.h"
#include "runtime/rank_environment.h"

DTRAIN_FORKS_IN_MAIN;

namespace dtrain {
namespace {

constexpr std::string_view kUsage =
    R"(Usage: dtrain-worker [--run-dir DIR [--resume]] CONFIG.yaml [key=value ...]

Runs one rank of a training job. Start several with `dtrain launch CONFIG.yaml` or
`torchrun --no-python dtrain-worker CONFIG.yaml`; started by hand, it trains alone.
)";

Config parse_arguments(const std::vector<std::string>& arguments) {
  constexpr std::string_view kRunDirFlag = "--run-dir";
  std::optional<fs::path> file;
  std::vector<config::Setting> settings;
  const auto set_run_dir = [&](const std::string& value) {
    settings.push_back({"launch.run_dir", config::Node::scalar(value), std::string(kRunDirFlag)});
  };
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    if (*word == kRunDirFlag) {
      set_run_dir(std::next(word) == arguments.end() ? "" : *++word);
    } else if (word->starts_with(std::string(kRunDirFlag) + "=")) {
      set_run_dir(word->substr(kRunDirFlag.size() + 1));
    } else if (*word == "--resume") {
      settings.push_back({"launch.resume", config::Node::scalar("true"), *word});
    } else if (word->starts_with('-')) {
      throw InputError(strf("unknown option {}\n{}", in_quotes(*word), trim(kUsage)));
    } else if (file) {
      settings.push_back(config::parse_override(*word));
    } else {
      file = *word;
    }
  }
  if (!file) throw InputError(strf("no config given\n{}", trim(kUsage)));
  Config config = load_config(*file, settings);
  if (!config.launch.command.empty()) {
    throw InputError(strf("{} runs its own launch.command; start it with dtrain launch",
                          in_quotes(file->native())));
  }
  return config;
}

// Under any launcher but ours, rank 0 looks after the run directory.
RunDirectory claim_run_directory(const Config& config, const RankEnvironment& self) {
  const fs::path& asked = config.launch.run_dir;
  if (asked.empty() && config.launch.resume) throw InputError("--resume needs --run-dir");
  RunDirectory run = asked.empty() ? RunDirectory::claim_default(config.name)
                     : config.launch.resume || self.attempt > 0 ? RunDirectory::reclaim(asked)
                                                                : RunDirectory::claim(asked);
  if (config.launch.resume) run.check_resuming_loses_nothing();
  const std::string yaml = to_yaml(config);
  const std::string saved = try_read_file(run.config()).value_or("");
  for (const std::string& change : config::check_resumable(saved, yaml, shown_path(run.root())))
    log_info(change);
  replace_file(run.config(), yaml, Durability::kProcessCrash);
  return run;
}

struct Inputs {
  Config config;
  DataSplits data;
};

// Loading before the fork lets all ranks, of all attempts, share one copy of the data.
Inputs load_and_fork(const std::vector<std::string>& arguments) {
  std::optional<Inputs> inputs;
  std::exception_ptr problem;
  try {
    const Config config = parse_arguments(arguments);
    inputs = {config, load_data(config.data)};
  } catch (const std::exception&) {
    problem = std::current_exception();  // for the ranks to report: a template has no error file
  }
  fork_ranks();
  if (!inputs) std::rethrow_exception(problem);
  return *inputs;
}

int run(const std::vector<std::string>& arguments) {
  const auto [config, data] = load_and_fork(arguments);
  report_phase(Phase::kStarting);
  const Environment environment = current_environment();
  const RankEnvironment self = RankEnvironment::from(environment);
  std::string run_dir = config.launch.run_dir.empty() ? value_of(environment, kRunDirVariable) : "";
  std::optional<RunDirectory> claim;
  if (run_dir.empty() && self.rank == 0) claim = claim_run_directory(config, self);

  report_phase(Phase::kJoining);
  const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(config.ddp.timeout));
  const Group group = detail::set_world(Group::from_environment({config.ddp.backend, timeout}));
  if (run_dir.empty()) run_dir = group.broadcast(claim ? claim->root().native() : "");
  if (!train(config, data, group, run_dir).was_stopped) return EXIT_SUCCESS;
  if (claim) log_info("to go on: add --resume --run-dir ", shell_quote(shown_path(run_dir)));
  return Checkpointer::exit_status();
}

}  // namespace
}  // namespace dtrain

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() == 1 && (arguments[0] == "--help" || arguments[0] == "-h")) {
    return dtrain::write_all(STDOUT_FILENO, dtrain::kUsage) ? EXIT_FAILURE : EXIT_SUCCESS;
  }
  if (arguments == std::vector<std::string>{"--version"})
    return dtrain::write_all(STDOUT_FILENO, "dtrain-worker " DTRAIN_VERSION "\n") ? EXIT_FAILURE
                                                                                  : EXIT_SUCCESS;
  if (arguments == std::vector<std::string>{"--probe"}) return dtrain::run_as_rank(dtrain::probe);
  for (const int harmless : {SIGPIPE, SIGXFSZ, SIGUSR1, SIGUSR2}) std::signal(harmless, SIG_IGN);
  dtrain::install_crash_handler();
  dtrain::keep_freed_memory();
  // All is written by now, and taking LibTorch apart would only cost time.
  dtrain::exit_at_once(dtrain::run_as_rank([&] { return dtrain::run(arguments); }));
}
