#pragma once

#include "dtrain/checkpoint/checkpointer.h"
#include "dtrain/data/loader.h"
#include "dtrain/data/task_data.h"
#include "dtrain/metrics/evaluate.h"
#include "dtrain/optim/schedule.h"

// From the config to the options of the library's parts.
namespace dtrain::detail {

/// Resizing and normalising, as for test data.
Transform plain_transform(const Config& config);
Transform training_transform(const Config& config);

/// `data` with `transform`. Tensors that have none keep their types, unless the config asks for
/// one.
Dataset transformed(const Dataset& data, const Transform& transform);

/// `data` as the model takes it, and on the device if `data.on_device` says so.
TaskData ready_for_training(TaskData data, const Config& config, c10::Device device);

/// Applies `train.deterministic`, or else lets cuDNN try its kernels. It holds for the process.
void choose_kernels(const Config& config, c10::Device device);

LoaderOptions loader_options(const Config& config, const Group& group);
EvaluateOptions evaluate_options(const Config& config, const Group& group);
CheckpointOptions checkpoint_options(const Config& config, const fs::path& run_dir);
Schedule plan_schedule(const Config& config, std::int64_t steps_per_epoch);

/// The figure that `checkpoint.best` names, if it is a number.
std::optional<Score> score_of(const Config& config, const Evaluation& evaluation);

}  // namespace dtrain::detail
