#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/config/launch_options.h"
#include "dtrain/files.h"

// The settings of a job, with their defaults. schema.cpp gives each its key, range and meaning.
namespace dtrain {

enum class DataFormat { kIdx, kGenerated };

struct DataConfig {
  DataFormat format = DataFormat::kIdx;
  fs::path path;
  std::int64_t train_samples = 2048;
  std::int64_t test_samples = 512;
};

enum class ModelName { kMlp, kConvnet };

struct ModelConfig {
  ModelName name = ModelName::kMlp;
  std::vector<std::int64_t> channels;  ///< Empty means the model's usual widths.
  std::vector<std::int64_t> hidden;    ///< Likewise.
  double dropout = 0;
};

/// `model` with the usual widths wherever it gives none.
ModelConfig with_default_widths(ModelConfig model);

enum class OptimizerName { kSgd };

struct OptimizerConfig {
  OptimizerName name = OptimizerName::kSgd;
  double lr = 0.05;
  double momentum = 0;
  bool nesterov = false;
  double weight_decay = 0;
};

enum class ScheduleName { kConstant, kLinear, kCosine };

struct ScheduleConfig {
  ScheduleName name = ScheduleName::kConstant;
  double warmup_epochs = 0;
};

struct TrainConfig {
  std::optional<std::int64_t> epochs;  ///< If unset: as many as max_steps needs, or else one.
  std::optional<std::int64_t> max_steps;
  std::int64_t batch_size = 128;
  std::int64_t log_every = 50;
};

enum class Backend { kAuto, kGloo, kNccl };

/// When rank 0's buffers, such as BatchNorm's running statistics, replace the other ranks'.
enum class BufferSync { kDisabled, kForwardPass, kBeforeEval };

struct DdpConfig {
  Backend backend = Backend::kAuto;
  BufferSync broadcast_buffers = BufferSync::kBeforeEval;
  bool find_unused_parameters = false;
  double bucket_cap_mb = 25;
  double timeout = 1800;
};

struct Config {
  std::string name;
  std::int64_t seed = 0;
  LaunchOptions launch;
  DataConfig data;
  ModelConfig model;
  OptimizerConfig optimizer;
  ScheduleConfig schedule;
  TrainConfig train;
  DdpConfig ddp;
};

}  // namespace dtrain
