#include "dtrain/train/objective.h"

#include <cmath>

#include <torch/nn/modules/linear.h>

#include "dtrain/nn/momentum_teacher.h"
#include "dtrain/nn/self_distillation.h"
#include "dtrain/nn/sync_batch_norm.h"

namespace dtrain::detail {
namespace {

class Supervised final : public Objective {
 public:
  explicit Supervised(const ObjectiveRequest& request)
      : smoothing_(request.config.loss.label_smoothing) {
    model = register_module("model",
                            make_model(request.config.model, request.plain_train.sample_shape(),
                                       request.classes, request.group.device()));
    if (request.config.loss.learn_temperature)
      log_temperature_ = loss_->register_parameter("log_temperature", at::zeros({}));
  }

  at::Tensor forward(const at::Tensor& inputs, const at::Tensor& targets,
                     std::int64_t /*step*/) override {
    return at::cross_entropy_loss(scores(inputs), targets, {}, at::Reduction::Sum,
                                  /*ignore_index=*/-100, smoothing_);
  }

  void begin(TrainingState& state) override { state.track("loss", *loss_); }

  Predict predictor(const EvaluateOptions& /*options*/) override {
    return [this](const at::Tensor& inputs) { return scores(inputs); };
  }

 private:
  at::Tensor scores(const at::Tensor& inputs) const {
    const at::Tensor raw = model->forward(inputs);
    return log_temperature_.defined() ? raw / log_temperature_.exp() : raw;
  }

  double smoothing_;
  std::shared_ptr<torch::nn::Module> loss_ =
      register_module("loss", std::make_shared<torch::nn::Module>());
  at::Tensor log_temperature_;
};

/// From features to their cosines with a set of prototypes.
class PrototypeHead : public torch::nn::Module {
 public:
  PrototypeHead(std::int64_t features, const LossConfig& config)
      : widen_(register_module(
            "fc1",
            torch::nn::Linear(torch::nn::LinearOptions(features, config.hidden).bias(false)))),
        norm_(register_module("bn1", SyncBatchNorm(config.hidden))),
        narrow_(register_module(
            "fc2", torch::nn::Linear(config.hidden, std::max<std::int64_t>(config.hidden / 4, 1)))),
        prototypes_(register_parameter(
            "prototypes", unit(at::randn({config.outputs, narrow_->options.out_features()})))) {}

  at::Tensor forward(const at::Tensor& features) {
    return at::linear(unit(narrow_(at::gelu(norm_(widen_(features))))), unit(prototypes_));
  }

 private:
  static at::Tensor unit(const at::Tensor& rows) {
    return rows / rows.norm(2, 1, /*keepdim=*/true).clamp_min(1e-6);
  }

  torch::nn::Linear widen_;
  SyncBatchNorm norm_;
  torch::nn::Linear narrow_;
  at::Tensor prototypes_;
};

struct ProjectedModel : torch::nn::Module {
  explicit ProjectedModel(const ObjectiveRequest& request)
      : backbone(register_module(
            "backbone", make_model(request.config.model, request.plain_train.sample_shape(), 0,
                                   request.group.device()))),
        head(register_module("head", std::make_shared<PrototypeHead>(backbone->feature_width,
                                                                     request.config.loss))) {}

  /// From [samples, views, ...] to [views, samples, prototypes].
  at::Tensor forward(const at::Tensor& inputs) {
    return head->forward(backbone->forward(inputs.transpose(0, 1).flatten(0, 1)))
        .unflatten(0, {inputs.size(1), inputs.size(0)});
  }

  std::shared_ptr<Classifier> backbone;
  std::shared_ptr<PrototypeHead> head;
};

/// DINO, or SwAV with a momentum teacher.
class Distillation final : public Objective {
 public:
  explicit Distillation(const ObjectiveRequest& request)
      : request_(request),
        student_(register_module("student", std::make_shared<ProjectedModel>(request))),
        teacher_(std::make_shared<ProjectedModel>(request)),
        dino_(request.config.loss.outputs, request.group) {
    model = student_->backbone;
    dino_.to(request.group.device());
  }

  at::Tensor forward(const at::Tensor& inputs, const at::Tensor& /*targets*/,
                     std::int64_t step) override {
    const LossConfig& loss = request_.config.loss;
    const double temperature = std::lerp(
        loss.teacher_temperature, loss.final_teacher_temperature.value_or(loss.teacher_temperature),
        static_cast<double>(step) / static_cast<double>(request_.total_steps));
    const at::Tensor scores = teacher_->forward(inputs);  // frozen, so it builds no graph
    const at::Tensor targets = loss.name == LossName::kDino
                                   ? dino_.forward(scores, temperature)
                                   : sinkhorn_targets(scores, request_.group, temperature);
    return cross_view_loss(student_->forward(inputs), targets, loss.temperature);
  }

  void begin(TrainingState& state) override {
    const auto& [momentum, final_momentum, buffers, weights] = request_.config.teacher;
    averager_.emplace(
        student_, teacher_,
        TeacherOptions{momentum, final_momentum, request_.total_steps, buffers, weights},
        request_.norm_group);
    state.track("head", *student_->head);
    state.track("teacher", *teacher_);
    state.track("loss", dino_);
  }

  void after_update(std::int64_t step) override { averager_->update(step); }

  Predict predictor(const EvaluateOptions& options) override {
    const std::int64_t samples = request_.plain_train.size();
    const std::int64_t kept = std::min(samples, request_.config.eval.bank_samples);
    const Dataset bank =
        request_.plain_train.subset((at::arange(kept, at::kLong) * samples).div(kept, "floor"));
    return knn_classifier(
        [this](const at::Tensor& inputs) { return model->forward(inputs); }, bank,
        {.classes = request_.classes, .neighbours = request_.config.eval.neighbours},
        request_.group, options);
  }

 private:
  ObjectiveRequest request_;
  std::shared_ptr<ProjectedModel> student_;
  // These are not submodules: DDP and the optimizer must not see them.
  std::shared_ptr<ProjectedModel> teacher_;
  DinoTargets dino_;
  std::optional<MomentumTeacher> averager_;
};

}  // namespace

std::shared_ptr<Objective> make_objective(const ObjectiveRequest& request) {
  if (request.config.loss.name == LossName::kCrossEntropy)
    return std::make_shared<Supervised>(request);
  return std::make_shared<Distillation>(request);
}

}  // namespace dtrain::detail
