#include <algorithm>

#include "dtrain/config/schema.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"

namespace dtrain::config {
namespace {

class Findings {
 public:
  explicit Findings(bool files_are_here) : files_are_here_(files_are_here) {}

  /// The message follows the key's name.
  void refuse_if(bool is_wrong, const std::string& key, const std::string& message) {
    if (is_wrong) conflicts_.push_back({key, strf("'{}' {}", key, message)});
  }

  void expect(const fs::path& path, fs::file_type type, const std::string& key,
              std::string_view mend = "") {
    std::error_code ignored;
    refuse_if(files_are_here_ && !path.empty() && fs::status(path, ignored).type() != type, key,
              strf("is {}, which is not a {}; correct the path{}", in_quotes(path.native()),
                   type == fs::file_type::directory ? "folder" : "file", mend));
  }

  std::vector<Conflict> take() { return std::move(conflicts_); }

 private:
  bool files_are_here_;
  std::vector<Conflict> conflicts_;
};

void check_data(const DataConfig& data, Findings& findings) {
  const bool is_table = data.format == DataFormat::kCsv;
  const bool is_text = data.format == DataFormat::kTokens;
  if (data.format != DataFormat::kGenerated) {
    findings.refuse_if(data.path.empty(), "data.path",
                       "is missing; set it to the folder with the data");
    std::error_code ignored;
    const bool is_file = (is_table || is_text) && !fs::is_directory(data.path, ignored);
    findings.expect(
        data.path, is_file ? fs::file_type::regular : fs::file_type::directory, "data.path",
        data.format == DataFormat::kIdx ? " or fetch the data (scripts/get-data fashion-mnist)"
                                        : "");
  }
  findings.refuse_if(is_table && data.target.empty(), "data.target",
                     "is missing; set it to the name of the column that is to be predicted");
  for (const auto& [key, is_set] : {std::pair("data.target", !data.target.empty()),
                                    {"data.ignore", !data.ignore.empty()},
                                    {"data.categorical", !data.categorical.empty()}})
    findings.refuse_if(is_set && !is_table, key, "is only for the format csv; remove it");
  for (const auto& [key, is_set] : {std::pair("data.mean", !data.mean.empty()),
                                    {"data.std", !data.std.empty()},
                                    {"data.resize", !data.resize.empty()},
                                    {"data.augment", !data.augment.empty()}})
    findings.refuse_if(is_set && (is_table || is_text), key, "is not for csv or tokens; remove it");
  findings.refuse_if(data.channels == 2, "data.channels", "must be 1 or 3");
  findings.refuse_if(data.resize.size() > 2, "data.resize",
                     "must be [height, width] or one number");
}

void check_model(const Config& config, Findings& findings) {
  const ModelConfig& model = config.model;
  const bool is_script = model.name == ModelName::kTorchScript;
  findings.refuse_if(model.name != ModelName::kConvnet && !model.channels.empty(), "model.channels",
                     "is only for convnet; remove it");
  findings.refuse_if(
      model.name != ModelName::kConvnet && model.name != ModelName::kMlp && !model.hidden.empty(),
      "model.hidden", "is only for mlp and convnet; remove it");
  findings.refuse_if(model.name != ModelName::kVit && model.drop_path > 0, "model.drop_path",
                     "is only for vit; remove it");
  findings.refuse_if(model.width % model.heads != 0, "model.heads",
                     strf("must divide 'model.width', which is {}", model.width));
  findings.refuse_if(is_script && model.dropout > 0, "model.dropout",
                     "does not reach into a TorchScript file; remove it");
  findings.refuse_if(is_script && model.path.empty(), "model.path",
                     "is missing; set it to the file that torch.jit.save wrote");
  findings.refuse_if(!is_script && !model.path.empty(), "model.path",
                     "is only for torchscript; initial weights go in 'model.weights'");
}

void check_gpt(const Config& config, Findings& findings) {
  const ModelConfig& model = config.model;
  const bool is_gpt = model.name == ModelName::kGpt;
  findings.refuse_if(is_gpt != (config.data.format == DataFormat::kTokens), "model.name",
                     is_gpt ? "is gpt, which needs 'data.format: tokens'"
                            : "must be gpt for 'data.format: tokens'");
  findings.refuse_if(is_gpt && config.loss.name != LossName::kCrossEntropy, "loss.name",
                     "must be cross_entropy for gpt");
  findings.refuse_if(!is_gpt && model.positions, "model.positions", "is only for gpt; remove it");
  findings.refuse_if(!is_gpt && model.vocabulary, "model.vocabulary", "is only for gpt; remove it");
  findings.refuse_if(
      is_gpt && model.positions && config.data.context > *model.positions, "data.context",
      strf("cannot be more than the model's {} positions", model.positions.value_or(0)));
}

void check_loss(const Config& config, Findings& findings) {
  const LossConfig& loss = config.loss;
  const bool has_teacher = loss.has_teacher();
  for (const auto& [key, is_set] :
       {std::pair("loss.learn_temperature", loss.learn_temperature),
        {"loss.label_smoothing", loss.label_smoothing > 0},
        {"loss.class_weights", loss.balances_classes || !loss.class_weights.empty()}}) {
    findings.refuse_if(is_set && (has_teacher || !config.has_classes()), key,
                       "is only for cross_entropy over classes; remove it");
  }
  findings.refuse_if(loss.name == LossName::kMse && config.data.format != DataFormat::kCsv &&
                         config.data.format != DataFormat::kNpy,
                     "loss.name", "is mse, which needs numbers to predict: the format csv or npy");
  findings.refuse_if(has_teacher && config.data.augment.empty(), "loss.name",
                     "compares two views of each image, so it needs 'data.augment', such as "
                     "[resized_crop, flip, jitter]");
  findings.refuse_if(has_teacher && config.model.name == ModelName::kTorchScript, "loss.name",
                     "needs a built-in model, whose last layer can be left out");
  findings.refuse_if(!has_teacher && !config.teacher.weights.empty(), "teacher.weights",
                     "needs a 'loss.name' of dino or swav");
}

void check_training(const Config& config, Findings& findings) {
  const OptimizerConfig& optimizer = config.optimizer;
  findings.refuse_if(optimizer.name != OptimizerName::kSgd && optimizer.momentum > 0,
                     "optimizer.momentum",
                     "is only for sgd; set it to 0, and use 'optimizer.betas'");
  findings.refuse_if(optimizer.nesterov && optimizer.momentum == 0, "optimizer.nesterov",
                     "needs an 'optimizer.momentum' above 0");
  findings.refuse_if(optimizer.betas.size() != 2, "optimizer.betas",
                     "must be two numbers, such as [0.9, 0.999]");
  findings.refuse_if(config.ddp.sharded && !optimizer.zero, "ddp.sharded",
                     "leaves each rank only its share of the gradients, so it needs "
                     "'optimizer.zero: true'");
  findings.refuse_if(
      config.train.accumulate > config.train.batch_size, "train.accumulate",
      strf("cannot be more than 'train.batch_size', which is {}", config.train.batch_size));
  const std::string& best = config.checkpoint.best;
  findings.refuse_if(best != "accuracy" && best != "loss" && best != "none" &&
                         std::ranges::count(config.eval.metrics, best) == 0,
                     "checkpoint.best", strf("is {}; add that to 'eval.metrics'", best));
  findings.refuse_if(!config.has_classes() && best == "accuracy", "checkpoint.best",
                     "must be loss or none, as there are no classes");
  findings.refuse_if(!config.has_classes() && !config.eval.metrics.empty(), "eval.metrics",
                     "is only for classes; remove it");
  findings.refuse_if(config.train.patience && best == "none", "train.patience",
                     "watches the figure that 'checkpoint.best' names, so that cannot be none");
}

// A run that has begun no longer needs these.
void check_initial_files(const Config& config, Findings& findings) {
  findings.expect(config.model.path, fs::file_type::regular, "model.path");
  for (const auto& [key, weights] : {std::pair("model.weights", config.model.weights),
                                     std::pair("teacher.weights", config.teacher.weights)}) {
    if (!is_checkpoint(weights) && !is_checkpoint(weights.parent_path()))
      findings.expect(weights_file(weights), fs::file_type::regular, key);
  }
}

}  // namespace

std::vector<Conflict> find_conflicts(const Config& config) {
  Findings findings(!config.launch.has_hosts());  // hosts check their own
  check_data(config.data, findings);
  check_model(config, findings);
  if (!config.launch.resume) check_initial_files(config, findings);
  check_gpt(config, findings);
  check_loss(config, findings);
  check_training(config, findings);
  return findings.take();
}

}  // namespace dtrain::config
