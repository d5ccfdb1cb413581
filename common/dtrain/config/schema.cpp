#include "dtrain/config/schema.h"

#include <limits>

#include "dtrain/text.h"

namespace dtrain {

ModelConfig with_default_widths(ModelConfig model) {
  using Widths = std::vector<std::int64_t>;
  const bool is_convnet = model.name == ModelName::kConvnet;
  if (model.channels.empty() && is_convnet) model.channels = {16, 32};
  if (model.hidden.empty()) model.hidden = is_convnet ? Widths{128} : Widths{512, 256};
  return model;
}

namespace config {

std::vector<Field> fields(Config& config) {
  constexpr IntegerRange kPositive{.min = 1};
  constexpr IntegerRange kWidth{.min = 1, .max = 1 << 20};
  constexpr IntegerRange kSamples{.min = 1, .max = 10'000'000};
  auto& [name, seed, launch, data, model, optimizer, schedule, train, ddp] = config;

  std::vector<Field> all{
      {"name", text(name), "Names the run directory; by default the file's own name."},
      {"seed", integer(seed, {.max = std::numeric_limits<std::int64_t>::max()}),
       "Decides the initial weights, the order of samples and dropout."},

      {"data.format", choice(data.format, {"idx", "generated"}),
       "idx reads MNIST-style files; generated is a small built-in image task."},
      {"data.path", path(data.path), "The folder that holds the data."},
      {"data.train_samples", integer(data.train_samples, kSamples),
       "Training images that the generated format makes."},
      {"data.test_samples", integer(data.test_samples, kSamples),
       "Test images that the generated format makes."},

      {"model.name", choice(model.name, {"mlp", "convnet"}), "The architecture."},
      {"model.channels", integers(model.channels, kWidth),
       "Channels of each convnet block; by default [16, 32]."},
      {"model.hidden", integers(model.hidden, kWidth),
       "Widths of the hidden layers; by default [512, 256] for mlp and [128] for convnet."},
      {"model.dropout", number(model.dropout, {.below = 1}), "Dropout before the last layer."},

      {"optimizer.name", choice(optimizer.name, {"sgd"}), "The algorithm."},
      {"optimizer.lr", number(optimizer.lr, {}),
       "The peak learning rate. It is never scaled by the rank count."},
      {"optimizer.momentum", number(optimizer.momentum, {.below = 1}), "SGD's momentum."},
      {"optimizer.nesterov", boolean(optimizer.nesterov), "Use Nesterov momentum."},
      {"optimizer.weight_decay", number(optimizer.weight_decay, {}), "L2 penalty."},

      {"schedule.name", choice(schedule.name, {"constant", "linear", "cosine"}),
       "How the learning rate falls to 0 after the warm-up, if it does."},
      {"schedule.warmup_epochs", number(schedule.warmup_epochs, {.below = 1e6}),
       "Epochs over which the learning rate rises linearly to its peak."},

      {"train.epochs", integer(train.epochs, kPositive),
       "Passes over the training data; by default as many as max_steps needs, or else 1."},
      {"train.max_steps", integer(train.max_steps, kPositive),
       "Stop after this many steps. If epochs is set, the schedule still spans all of them."},
      {"train.batch_size", integer(train.batch_size, kPositive),
       "Samples per optimizer step, all ranks together."},
      {"train.log_every", integer(train.log_every, kPositive),
       "Steps between training lines in metrics.jsonl."},

      {"ddp.backend", choice(ddp.backend, {"auto", "gloo", "nccl"}), "The collective back end."},
      {"ddp.broadcast_buffers",
       choice(ddp.broadcast_buffers, {"disabled", "forward_pass", "before_eval"}),
       "When rank 0's buffers replace those of the other ranks."},
      {"ddp.find_unused_parameters", boolean(ddp.find_unused_parameters),
       "Allow parameters that a step does not use."},
      {"ddp.bucket_cap_mb", number(ddp.bucket_cap_mb, {.below = 1e6}),
       "MiB of gradients that are reduced in one call."},
      {"ddp.timeout", number(ddp.timeout, {.min = 0.001, .below = 1e7}),
       "Seconds that a rank waits for the others in a collective."},
  };
  for (Field& field : launch_fields(launch)) all.push_back(std::move(field));
  return all;
}

std::vector<Conflict> find_conflicts(const Config& config) {
  std::vector<Conflict> conflicts;
  const DataConfig& data = config.data;
  const bool is_read_here = !config.launch.has_hosts();  // hosts check their own
  std::error_code ignored;
  if (data.format != DataFormat::kGenerated && data.path.empty()) {
    conflicts.push_back({"data", "'data.path' is missing; set it to the folder with the data"});
  } else if (data.format != DataFormat::kGenerated && is_read_here &&
             !fs::is_directory(data.path, ignored)) {
    conflicts.push_back(
        {"data.path", strf("'data.path' is {}, which is not a folder; correct the path or fetch "
                           "the data (scripts/get-data fashion-mnist)",
                           in_quotes(data.path.native()))});
  }
  if (config.model.name != ModelName::kConvnet && !config.model.channels.empty()) {
    conflicts.push_back({"model.channels", "'model.channels' is only for convnet; remove it"});
  }
  if (config.optimizer.nesterov && config.optimizer.momentum == 0) {
    conflicts.push_back(
        {"optimizer.nesterov", "'optimizer.nesterov' needs an 'optimizer.momentum' above 0"});
  }
  return conflicts;
}

}  // namespace config
}  // namespace dtrain
