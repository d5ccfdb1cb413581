#include "dtrain/train/settings.h"

#include <algorithm>
#include <cmath>

#include "dtrain/config/load.h"
#include "dtrain/run_directory.h"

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
  transform.views = config.loss.name == LossName::kCrossEntropy ? 1 : 2;
  transform.seed = static_cast<std::uint64_t>(config.seed);
  return transform;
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

EvaluateOptions evaluate_options(const Config& config, const Group& group, std::int64_t classes) {
  using Make = Metric (*)(std::int64_t);
  const std::map<std::string, Make> makers{{"top_k", top_k_accuracy},
                                           {"precision", precision},
                                           {"recall", recall},
                                           {"f1", f1},
                                           {"confusion_matrix", confusion_matrix}};
  EvaluateOptions options{.batch_size = config.train.batch_size / config.train.accumulate,
                          .workers = loader_options(config, group).workers};
  for (const std::string& name : config.eval.metrics)
    options.metrics.emplace(name, makers.at(name)(name == "top_k" ? config.eval.top_k : classes));
  return options;
}

CheckpointOptions checkpoint_options(const Config& config, const fs::path& run_dir) {
  Config saved = config;
  saved.launch = {};  // its variables may hold secrets, and checkpoints get passed around
  return {.folder = config.checkpoint.enabled ? RunDirectory(run_dir).checkpoints() : "",
          .every_steps = config.checkpoint.every_steps.value_or(0),
          .every_seconds = config.checkpoint.every_seconds,
          .keep = config.checkpoint.keep,
          // The built-in models have a generator of their own.
          .tracks_default_generators = config.model.name == ModelName::kTorchScript,
          .config = to_yaml(saved)};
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
  if (name == "loss") return Score{name, evaluation.loss, /*lower_is_better=*/true};
  return Score{name, name == "accuracy" ? evaluation.accuracy : evaluation.figures.at(name)};
}

}  // namespace dtrain::detail
