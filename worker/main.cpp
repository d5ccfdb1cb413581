// dtrain-worker: one rank of a training job that a config describes.
#include <malloc.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <optional>

#include <c10/util/Exception.h>

#include "dtrain/config/load.h"
#include "dtrain/error.h"
#include "dtrain/run_directory.h"
#include "dtrain/runtime/crash_handler.h"
#include "dtrain/runtime/fork.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/text.h"
#include "dtrain/train/trainer.h"
#include "rendezvous/error_file.h"
#include "rendezvous/rank_environment.h"

DTRAIN_FORKS_IN_MAIN;

namespace dtrain {
namespace {

constexpr std::string_view kUsage =
    R"(Usage: dtrain-worker [--run-dir DIR] CONFIG.yaml [key=value ...]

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

// dtrain launch has prepared the directory. Under any other launcher that falls to rank 0.
fs::path prepare_run_directory(const Config& config) {
  const Environment environment = current_environment();
  const RankEnvironment self = RankEnvironment::from(environment);
  const fs::path& asked = config.launch.run_dir;
  fs::path prepared = value_of(environment, kRunDirVariable);
  if (self.rank != 0) return {};
  if (!prepared.empty() && asked.empty()) return prepared;
  if (self.attempt > 0 && fs::is_directory(asked)) return asked;
  const RunDirectory run =
      asked.empty() ? RunDirectory::claim_default(config.name) : RunDirectory::claim(asked);
  replace_file(run.config(), to_yaml(config), Durability::kProcessCrash);
  return run.root();
}

// Exits without unwinding: a process group's destructor waits for collectives that will not end.
[[noreturn]] void fail(const std::string& message, int status) {
  std::ignore = write_all(STDERR_FILENO, strf("dtrain-worker: {}\n", message));
  if (const char* const file = std::getenv(kErrorFileVariable)) {
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    const RecordedError error{
        .message = message, .time = now.count(), .permanent = status == kExitBadInput};
    try {
      replace_file(file, error.to_json(), Durability::kProcessCrash);
    } catch (const std::system_error& unwritable) {
      std::ignore = write_all(STDERR_FILENO, strf("dtrain-worker: {}\n", unwritable.what()));
    }
  }
  std::_Exit(status);
}

// Every step frees and allocates the same large tensors. Left to itself, glibc hands them back to
// the kernel each time, and half of a convnet's step goes to page faults.
void keep_freed_memory() {
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);  // the largest that glibc allows
  ::mallopt(M_TRIM_THRESHOLD, 1 << 30);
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

void run(const std::vector<std::string>& arguments) {
  keep_freed_memory();
  std::optional<Group> group;
  try {
    const auto [config, data] = load_and_fork(arguments);
    report_phase(Phase::kStarting);
    const fs::path run_dir = prepare_run_directory(config);
    const std::chrono::duration<double> timeout(config.ddp.timeout);
    report_phase(Phase::kJoining);
    group =
        Group::from_environment({.backend = config.ddp.backend,
                                 .timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout)});
    train(config, data, *group, run_dir);
  } catch (const InputError& error) {
    fail(error.what(), kExitBadInput);
  } catch (const c10::Error& error) {
    fail(error.what_without_backtrace(), EXIT_FAILURE);
  } catch (const std::exception& error) {
    fail(error.what(), EXIT_FAILURE);
  }
}

}  // namespace
}  // namespace dtrain

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() == 1 && (arguments[0] == "--help" || arguments[0] == "-h")) {
    return dtrain::write_all(STDOUT_FILENO, dtrain::kUsage) ? EXIT_FAILURE : EXIT_SUCCESS;
  }
  for (const int harmless : {SIGPIPE, SIGUSR1, SIGUSR2}) std::signal(harmless, SIG_IGN);
  dtrain::install_crash_handler();
  dtrain::run(arguments);
  return EXIT_SUCCESS;
}
