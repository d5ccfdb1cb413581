#include "dtrain/train/settings.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "dtrain/config/load.h"
#include "dtrain/run_directory.h"
#include "dtrain/runtime/device.h"

namespace dtrain::detail {

Transform plain_transform(const Config& config) {
  return {.resize = config.data.resize, .mean = config.data.mean, .std = config.data.std};
}

Transform training_transform(const Config& config) {
  const auto has = [&](const char* name) {
    return std::ranges::count(config.data.augment, name) > 0;
  };
  Transform transform = plain_transform(config);
  transform.min_area = has("resized_crop") ? config.data.min_area : 1;
  transform.pad = has("pad_crop") ? config.data.pad : 0;
  transform.flip = has("flip");
  transform.jitter = has("jitter");
  transform.views = config.loss.has_teacher() ? 2 : 1;
  transform.seed = static_cast<std::uint64_t>(config.seed);
  return transform;
}

Dataset transformed(const Dataset& data, const Transform& transform) {
  return data.has_transform() || transform.changes_samples() ? data.with(transform) : data;
}

TaskData ready_for_training(TaskData data, const Config& config, c10::Device device) {
  data.description = measured_description(data, config);
  std::vector<Dataset*> parts{&data.train, &*data.test};
  if (data.validation) parts.push_back(&*data.validation);
  // The choice goes by all of the memory and not by what is free, so that a resume makes it alike.
  std::int64_t room = device_memory_bytes(device) / 4;
  for (Dataset* const part : parts) {
    *part = standardised(*part, data.description);
    const bool is_cheap = part->holds_tensors() || config.data.format == DataFormat::kTokens;
    const bool fits = room > 0 && is_cheap && (room -= part->stored_bytes()) > 0;
    if (config.data.on_device == OnDevice::kAlways ||
        (config.data.on_device == OnDevice::kAuto && fits))
      *part = part->resident_on(device);
  }
  return data;
}

void choose_kernels(const Config& config, c10::Device device) {
  at::Context& context = at::globalContext();
  if (device.is_cuda()) context.setBenchmarkCuDNN(!config.train.deterministic);
  if (!config.train.deterministic) return;
  if (device.is_cuda()) ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
  context.setDeterministicCuDNN(true);
  context.setDeterministicAlgorithms(true, /*warn_only=*/false);
  context.setDeterministicFillUninitializedMemory(false);
}

LoaderOptions loader_options(const Config& config, const Group& group) {
  // From memory and for the CPU, a thread would only compete with the step for its core.
  const bool gains_from_threads =
      config.data.format == DataFormat::kImageFolder || !group.device().is_cpu();
  return {.batch_size = config.train.batch_size,
          .seed = static_cast<std::uint64_t>(config.seed),
          .drop_last = config.train.drop_last,
          .workers = config.data.workers.value_or(gains_from_threads ? 2 : 0)};
}

EvaluateOptions evaluate_options(const Config& config, const Group& group) {
  return {.batch_size = config.train.batch_size / config.train.accumulate,
          .workers = loader_options(config, group).workers};
}

CheckpointOptions checkpoint_options(const Config& config, const fs::path& run_dir) {
  Config saved = config;
  saved.launch = {};  // its variables may hold secrets, and checkpoints get passed around
  return {.folder = config.checkpoint.enabled ? RunDirectory(run_dir).checkpoints() : "",
          .every_steps = config.checkpoint.every_steps.value_or(0),
          .every_seconds = config.checkpoint.every_seconds,
          .keep = config.checkpoint.keep,
          .keep_every = config.checkpoint.keep_every.value_or(0),
          // The built-in models have a generator of their own.
          .tracks_default_generators = config.model.name == ModelName::kTorchScript,
          .config = to_yaml(saved),
          .is_of_a_run = true};
}

Schedule plan_schedule(const Config& config, std::int64_t steps_per_epoch) {
  const auto& [epochs, max_steps] = std::tie(config.train.epochs, config.train.max_steps);
  return {.name = config.schedule.name,
          .warmup_steps =
              std::llround(config.schedule.warmup_epochs * static_cast<double>(steps_per_epoch)),
          .total_steps = epochs ? *epochs * steps_per_epoch : max_steps.value_or(steps_per_epoch)};
}

std::optional<Score> score_of(const Config& config, const Evaluation& evaluation) {
  const std::string& name = config.checkpoint.best;
  if (name == "none") return std::nullopt;
  Score score{"loss", evaluation.loss, /*lower_is_better=*/true};
  if (name == "accuracy" && !std::isnan(evaluation.accuracy)) score = {name, evaluation.accuracy};
  if (name != "accuracy" && name != "loss") score = {name, evaluation.figures.at(name)};
  return std::isfinite(score.value) ? std::optional(score) : std::nullopt;
}

}  // namespace dtrain::detail
