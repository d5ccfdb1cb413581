#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/config/choices.h"
#include "dtrain/config/launch_options.h"
#include "dtrain/files.h"

// The settings of a job, with their defaults. schema.cpp gives each its key, range and meaning.
namespace dtrain {

enum class DataFormat { kIdx, kCifar10, kImageFolder, kNpy, kGenerated, kCsv, kTokens };
enum class MissingValues { kRefuse, kDrop, kMean };
enum class PictureKinds { kAll, kPngAndJpeg };
enum class OnDevice { kAuto, kAlways, kNever };

struct DataConfig {
  DataFormat format = DataFormat::kIdx;
  fs::path path;
  std::int64_t train_samples = 2048;
  std::int64_t test_samples = 512;
  std::int64_t channels = 3;
  std::vector<std::int64_t> resize;
  std::vector<double> mean;
  std::vector<double> std;
  std::vector<std::string> augment;
  std::int64_t pad = 4;
  double min_area = 0.5;
  std::optional<std::int64_t> workers;
  double test_share = 0.2;
  std::string validation;  ///< A share, a number of samples, the name of a part, or empty.
  PictureKinds pictures = PictureKinds::kAll;
  std::string target;
  std::vector<std::string> ignore;
  std::vector<std::string> categorical;
  MissingValues missing = MissingValues::kRefuse;
  std::int64_t context = 128;
  OnDevice on_device = OnDevice::kAuto;
};

enum class ModelName { kMlp, kConvnet, kResnet18, kVit, kTorchScript, kGpt };

struct ModelConfig {
  ModelName name = ModelName::kMlp;
  std::vector<std::int64_t> channels;  ///< Empty means the model's usual widths.
  std::vector<std::int64_t> hidden;    ///< Likewise.
  double dropout = 0;
  std::int64_t patch = 4;
  std::int64_t width = 64;
  std::int64_t depth = 4;
  std::int64_t heads = 4;
  double drop_path = 0;
  fs::path path;
  fs::path weights;
  std::vector<std::string> freeze;
  std::optional<std::int64_t> positions;   ///< If unset, as many as a sample has tokens.
  std::optional<std::int64_t> vocabulary;  ///< If unset, as many as the data needs.
};

/// `model` with the usual widths wherever it gives none.
ModelConfig with_default_widths(ModelConfig model);

enum class LossName { kCrossEntropy, kDino, kSwav, kMse };

struct LossConfig {
  LossName name = LossName::kCrossEntropy;
  double label_smoothing = 0;
  bool learn_temperature = false;
  std::int64_t hidden = 256;
  std::int64_t outputs = 256;
  double temperature = 0.1;
  double teacher_temperature = 0.04;
  std::optional<double> final_teacher_temperature;
  std::vector<double> class_weights;
  bool balances_classes = false;

  bool has_teacher() const { return name == LossName::kDino || name == LossName::kSwav; }
};

struct TeacherConfig {
  double momentum = 0.996;
  std::optional<double> final_momentum;
  TeacherBuffers buffers = TeacherBuffers::kOwn;
  fs::path weights;
};

enum class OptimizerName { kSgd, kAdam, kAdamW };

struct OptimizerConfig {
  OptimizerName name = OptimizerName::kSgd;
  std::optional<double> lr;
  double momentum = 0;
  bool nesterov = false;
  double weight_decay = 0;
  std::vector<double> betas{0.9, 0.999};
  double eps = 1e-8;
  bool zero = false;

  double peak_rate() const { return lr.value_or(name == OptimizerName::kSgd ? 0.05 : 1e-3); }
};

struct ScheduleConfig {
  ScheduleName name = ScheduleName::kConstant;
  double warmup_epochs = 0;
};

struct TrainConfig {
  std::optional<std::int64_t> epochs;  ///< If unset: as many as max_steps needs, or else one.
  std::optional<std::int64_t> max_steps;
  std::int64_t batch_size = 128;
  bool drop_last = false;
  std::int64_t accumulate = 1;
  Precision precision = Precision::kFp32;
  std::optional<double> clip_grad_norm;
  std::int64_t log_every = 50;
  std::optional<std::int64_t> patience;
  double min_delta = 0;
  bool cuda_graph = false;
  bool deterministic = false;
};

struct EvalConfig {
  std::int64_t every_epochs = 1;
  std::vector<std::string> metrics;
  std::int64_t top_k = 5;
  std::int64_t neighbours = 20;
  std::int64_t bank_samples = 10'000;
};

struct DdpConfig {
  Backend backend = Backend::kAuto;
  bool sync_batchnorm = false;
  std::int64_t sync_batchnorm_group = 0;
  BufferSync broadcast_buffers = BufferSync::kBeforeEval;
  bool find_unused_parameters = false;
  double bucket_cap_mb = 25;
  GradCompression grad_compress = GradCompression::kNone;
  bool sharded = false;
  double timeout = 1800;
};

struct CheckpointConfig {
  bool enabled = true;
  std::optional<std::int64_t> every_steps;
  double every_seconds = 60;
  std::int64_t keep = 2;
  std::optional<std::int64_t> keep_every;
  std::string best = "accuracy";
};

struct Config {
  std::string name;
  std::int64_t seed = 0;
  std::optional<std::int64_t> folds;
  LaunchOptions launch;
  DataConfig data;
  ModelConfig model;
  LossConfig loss;
  TeacherConfig teacher;
  OptimizerConfig optimizer;
  ScheduleConfig schedule;
  TrainConfig train;
  EvalConfig eval;
  DdpConfig ddp;
  CheckpointConfig checkpoint;

  /// Whether each sample belongs to one class.
  bool has_classes() const { return loss.name != LossName::kMse && model.name != ModelName::kGpt; }
};

}  // namespace dtrain
