// dtrain-worker: one rank of a job that trains from a config, or that uses a trained model.
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <optional>

#include "arguments.h"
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
#include "dtrain/train/trained_model.h"
#include "dtrain/train/trainer.h"
#include "probe.h"
#include "runtime/rank/environment.h"

DTRAIN_FORKS_IN_MAIN;

namespace dtrain {
namespace {

// Under any launcher but ours, rank 0 looks after the run directory.
class OwnRun {
 public:
  OwnRun(const Config& config, const RankEnvironment& self)
      : yaml_(to_yaml(config)), directory_(claim(config, self)) {
    if (!is_present(directory_.config())) accept();
  }

  const fs::path& root() const { return directory_.root(); }

  /// An earlier config stays until the new one is known to fit the run.
  void accept() const { write_config(directory_.config(), yaml_, Durability::kProcessCrash); }

 private:
  RunDirectory claim(const Config& config, const RankEnvironment& self) const {
    const fs::path& asked = config.launch.run_dir;
    if (asked.empty() && config.launch.resume) throw InputError("--resume needs --run-dir");
    if (asked.empty()) return RunDirectory::claim_default(config.name);
    if (!config.launch.resume && self.attempt == 0) return RunDirectory::claim(asked);

    const RunDirectory run(asked);
    run.check_can_be_reclaimed();
    if (config.launch.resume) {
      if (const auto note = run.check_resuming_loses_nothing(config.checkpoint.enabled))
        log_warning(*note);
    }
    const std::string saved = read_if_present(run.config()).value_or("");
    for (const std::string& change : config::check_resumable(saved, yaml_, shown_path(run.root())))
      log_info(change);
    return RunDirectory::reclaim(asked);
  }

  std::string yaml_;
  RunDirectory directory_;
};

struct Inputs {
  Config config;
  TaskData data;
};

// Loading before the fork lets all ranks, of all attempts, share one copy of the data.
Inputs load_and_fork(const WorkerArguments& arguments) {
  std::optional<Inputs> inputs;
  std::exception_ptr problem;
  try {
    const Config config = arguments.load_config();
    inputs = {config, load_task_data(config)};
  } catch (const std::exception&) {
    problem = std::current_exception();  // for the ranks to report: a template has no error file
  }
  fork_ranks();
  if (!inputs) std::rethrow_exception(problem);
  return *inputs;
}

int use_model(const WorkerArguments& arguments) {
  fork_ranks();
  if (!arguments.error.empty()) throw InputError(arguments.error);
  detail::ModelUse use{.run = arguments.evaluated_run + arguments.predicting_run,
                       .input = arguments.input,
                       .output = arguments.output,
                       .split = arguments.split,
                       .prints_json = arguments.prints_json};
  if (!arguments.weights.empty())
    use.weights =
        arguments.weights == "best" ? detail::WhichWeights::kBest : detail::WhichWeights::kLast;
  std::ranges::transform(arguments.overrides, std::back_inserter(use.overrides),
                         config::parse_override);

  report_phase(Phase::kJoining);
  const Group group = detail::set_world(Group::from_environment());
  report_phase(Phase::kStarting);
  (arguments.predicting_run.empty() ? detail::evaluate_run : detail::predict_from_run)(use, group);
  group.barrier();
  group.shut_down();
  return EXIT_SUCCESS;
}

int run(const WorkerArguments& arguments) {
  if (arguments.uses_a_model()) return use_model(arguments);
  const auto [config, data] = load_and_fork(arguments);
  report_phase(Phase::kStarting);
  const Environment environment = current_environment();
  const RankEnvironment self = RankEnvironment::from(environment);
  std::string run_dir = config.launch.run_dir.empty() ? value_of(environment, kRunDirVariable) : "";
  std::optional<OwnRun> claim;
  if (run_dir.empty() && self.rank == 0) claim.emplace(config, self);

  report_phase(Phase::kJoining);
  const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(config.ddp.timeout));
  const Group group = detail::set_world(Group::from_environment({config.ddp.backend, timeout}));
  if (run_dir.empty()) run_dir = group.broadcast(claim ? claim->root().native() : "");
  const auto accept = [&] { claim ? claim->accept() : void(); };
  const TrainResult result = detail::train_run(config, data, make_task, group, run_dir, accept);
  group.shut_down();
  if (!result.was_stopped) return EXIT_SUCCESS;
  if (claim) log_info("to go on: add --resume --run-dir ", shell_quote(shown_path(run_dir)));
  return Checkpointer::exit_status();
}

}  // namespace
}  // namespace dtrain

int main(int argc, char** argv) {
  const dtrain::WorkerArguments arguments = dtrain::parse_worker_arguments(argc, argv);
  if (!arguments.answer.empty())
    return dtrain::write_all(STDOUT_FILENO, arguments.answer) ? EXIT_FAILURE : EXIT_SUCCESS;
  if (arguments.probes) return dtrain::run_as_rank(dtrain::probe);

  for (const int harmless : {SIGPIPE, SIGXFSZ, SIGUSR1, SIGUSR2}) std::signal(harmless, SIG_IGN);
  dtrain::install_crash_handler();
  dtrain::keep_freed_memory();
  // All is written by now, and taking LibTorch apart would only cost time.
  dtrain::exit_at_once(dtrain::run_as_rank([&] { return dtrain::run(arguments); }));
}
