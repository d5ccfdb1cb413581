#pragma once

#include "dtrain/checkpoint/checkpointer.h"
#include "dtrain/data/loader.h"
#include "dtrain/metrics/evaluate.h"
#include "dtrain/optim/schedule.h"

// From the config to the options of the library's parts.
namespace dtrain::detail {

/// Resizing and normalising, as for test data.
Transform plain_transform(const Config& config);
Transform training_transform(const Config& config);

LoaderOptions loader_options(const Config& config, const Group& group);
EvaluateOptions evaluate_options(const Config& config, const Group& group, std::int64_t classes);
CheckpointOptions checkpoint_options(const Config& config, const fs::path& run_dir);
Schedule plan_schedule(const Config& config, std::int64_t steps_per_epoch);

/// The figure that `checkpoint.best` names.
std::optional<Score> score_of(const Config& config, const Evaluation& evaluation);

}  // namespace dtrain::detail
