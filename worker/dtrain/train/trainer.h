#pragma once

#include <functional>

#include "dtrain/config/config.h"
#include "dtrain/data/dataset.h"
#include "dtrain/distributed/group.h"
#include "dtrain/metrics/evaluate.h"

namespace dtrain {

struct TrainResult {
  /// The last evaluation; with folds, their mean, and the samples of all.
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

namespace detail {
/// `train`, in which `on_accepted` is called once on rank 0, when the config and the data are known
/// to fit what `run_dir` holds. Until then, and if this throws InputError before, no file there has
/// changed.
TrainResult train_run(const Config& config, const DataSplits& data, const Group& group,
                      const fs::path& run_dir, const std::function<void()>& on_accepted);

struct TrainingJob {
  const Config& config;
  fs::path torchscript;  ///< Stands in for `model.path`, which may be gone.
  std::function<void()> on_accepted;
};

/// One model, whatever `config.folds` is. `label` begins each line that it prints.
TrainResult train_once(const TrainingJob& job, const DataSplits& data, const Group& group,
                       const fs::path& run_dir, const std::string& label);

TrainResult cross_validate(const TrainingJob& job, const DataSplits& data, const Group& group,
                           const fs::path& run_dir);

}  // namespace detail

}  // namespace dtrain
