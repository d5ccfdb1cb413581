#include <cmath>

#include <torch/nn/modules/linear.h>

#include "dtrain/nn/momentum_teacher.h"
#include "dtrain/nn/self_distillation.h"
#include "dtrain/nn/sync_batch_norm.h"
#include "dtrain/tasks/built_in.h"

namespace dtrain::detail {
namespace {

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
  explicit ProjectedModel(const TaskRequest& request)
      : backbone(register_module("backbone", model_for(request, 0))),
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
class Distillation final : public TaskWithClasses {
 public:
  explicit Distillation(const TaskRequest& request)
      : TaskWithClasses(request),
        request_(request),
        student_(register_module("student", std::make_shared<ProjectedModel>(request))),
        teacher_(std::make_shared<ProjectedModel>(request)),
        dino_(request.config.loss.outputs, request.group),
        temperature_(at::ones({}, at::TensorOptions(request.group.device()).dtype(at::kDouble))),
        students_share_(at::zeros({}, request.group.device())) {
    model = student_->backbone;
    dino_.to(request.group.device());
  }

  void before_step(std::int64_t step) override {
    const LossConfig& loss = request_.config.loss;
    temperature_.fill_(std::lerp(
        loss.teacher_temperature, loss.final_teacher_temperature.value_or(loss.teacher_temperature),
        static_cast<double>(step) / static_cast<double>(request_.total_steps)));
    students_share_.fill_(1 - averager_->momentum(step));
  }

  at::Tensor forward(const TensorMap& batch) override {
    const LossConfig& loss = request_.config.loss;
    const at::Tensor& inputs = batch.at(kInputs);
    const at::Tensor scores = teacher_->forward(inputs);  // frozen, so it builds no graph
    const at::Tensor targets =
        loss.name == LossName::kDino
            ? dino_.forward_at(scores, temperature_)
            : sinkhorn_targets(scores.to(at::kDouble) / temperature_, request_.group, 1);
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

  void after_update(const at::Tensor& was_applied) override {
    averager_->blend_in(students_share_ * was_applied);
  }

  std::vector<at::Tensor> further_state() const override {
    std::vector<at::Tensor> state = teacher_->parameters();
    std::ranges::copy(teacher_->buffers(), std::back_inserter(state));
    state.push_back(dino_.center);
    return state;
  }

  void prepare_to_evaluate(const EvaluateOptions& options) override {
    const std::int64_t samples = request_.train.value().size();
    const std::int64_t kept = std::min(samples, request_.config.eval.bank_samples);
    const Dataset bank =
        request_.train->subset((at::arange(kept, at::kLong) * samples).div(kept, "floor"));
    vote_ = knn_classifier(
        [this](const at::Tensor& inputs) { return student_->backbone->forward(inputs); }, bank,
        {.classes = request_.description.outputs, .neighbours = request_.config.eval.neighbours},
        request_.group, options);
  }

  at::Tensor predict(const TensorMap& batch) override { return vote_(batch.at(kInputs)); }

 private:
  TaskRequest request_;
  std::shared_ptr<ProjectedModel> student_;
  // These are not submodules: DDP and the optimizer must not see them.
  std::shared_ptr<ProjectedModel> teacher_;
  DinoTargets dino_;
  std::optional<MomentumTeacher> averager_;
  at::Tensor temperature_;
  at::Tensor students_share_;
  Predict vote_;
};

}  // namespace

std::shared_ptr<Task> make_distillation(const TaskRequest& request) {
  return std::make_shared<Distillation>(request);
}

}  // namespace dtrain::detail
