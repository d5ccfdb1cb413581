#pragma once

#include <functional>

#include "dtrain/config/config.h"
#include "dtrain/data/task_data.h"
#include "dtrain/distributed/group.h"
#include "dtrain/tasks/task.h"

namespace dtrain {

struct TrainResult {
  /// The last evaluation of the test data; with folds, their mean, and the samples of all.
  Evaluation evaluation;
  /// A signal ended the run early, with its state saved. `Checkpointer::exit_status` says which.
  bool was_stopped = false;
};

/// Trains as `config` says, going on from the checkpoints in `run_dir` if it has any. Every rank of
/// `group` calls this with the same arguments. Its rank 0 prints progress and writes the metrics,
/// checkpoints and weights; with folds, the first rank of each fold does.
///
/// Threads may each call this with a `Group::alone()` and a directory of their own.
TrainResult train(const Config& config, const DataSplits& data, const Group& group,
                  const fs::path& run_dir);

/// The same for any task over named tensors. The config's `model` and `loss` mean only what `make`
/// takes from them. Parts that `data` lacks are split off by the seed.
TrainResult train_task(const Config& config, const TaskData& data, const MakeTask& make,
                       const Group& group, const fs::path& run_dir);

namespace detail {
/// `train_task`, in which `on_accepted` is called once on rank 0, when the config and the data are
/// known to fit what `run_dir` holds. Until then, and if this throws InputError before, no file
/// there has changed.
TrainResult train_run(const Config& config, const TaskData& data, const MakeTask& make,
                      const Group& group, const fs::path& run_dir,
                      const std::function<void()>& on_accepted);

struct TrainingJob {
  const Config& config;
  const MakeTask& make;
  fs::path torchscript;  ///< Stands in for `model.path`, which may be gone.
  std::function<void()> on_accepted;
};

/// One model, whatever `config.folds` is. `label` begins each line that it prints.
TrainResult train_once(const TrainingJob& job, const TaskData& data, const Group& group,
                       const fs::path& run_dir, const std::string& label);

TrainResult cross_validate(const TrainingJob& job, const TaskData& data, const Group& group,
                           const fs::path& run_dir);

}  // namespace detail

}  // namespace dtrain
