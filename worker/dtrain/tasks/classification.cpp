#include "dtrain/error.h"
#include "dtrain/tasks/built_in.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

/// Undefined if all classes count alike.
at::Tensor weights_of_classes(const TaskRequest& request) {
  const LossConfig& loss = request.config.loss;
  const std::int64_t classes = request.description.outputs;
  if (!request.train) return {};
  if (loss.balances_classes) {
    const at::Tensor counts =
        at::bincount(request.train->targets(), {}, classes).clamp_min(1).to(at::kDouble);
    return (static_cast<double>(request.train->size()) / (counts * classes)).to(at::kFloat);
  }
  if (loss.class_weights.empty()) return {};
  if (std::ssize(loss.class_weights) != classes) {
    const std::string names = join(request.description.class_names, ", ");
    throw InputError(
        strf("'loss.class_weights' has {}, but the data has {} classes; give one for each{}",
             count_of(std::ssize(loss.class_weights), "number"), classes,
             names.empty() ? "" : ", in the order " + printable(head_of(names, 300))));
  }
  return at::tensor(loss.class_weights, at::kDouble).to(at::kFloat);
}

class Classification final : public TaskWithClasses {
 public:
  explicit Classification(const TaskRequest& request)
      : TaskWithClasses(request),
        smoothing_(request.config.loss.label_smoothing),
        class_weights_(weights_of_classes(request)),
        classifier_(register_module("model", model_for(request, request.description.outputs))) {
    model = classifier_;
    if (class_weights_.defined()) class_weights_ = class_weights_.to(request.group.device());
    if (request.config.loss.learn_temperature)
      log_temperature_ = loss_->register_parameter("log_temperature", at::zeros({}));
  }

  at::Tensor forward(const TensorMap& batch) override {
    const at::Tensor& targets = batch.at(kTargets);
    if (targets.is_floating_point() || targets.dim() != 1)
      throw InputError(
          "the targets are not class indices; to predict numbers, set loss.name to mse");
    return at::cross_entropy_loss(predict(batch), targets, class_weights_, at::Reduction::Sum,
                                  /*ignore_index=*/-100, smoothing_);
  }

  at::Tensor weight(const TensorMap& batch) const override {
    return class_weights_.defined()
               ? class_weights_.index_select(0, batch.at(kTargets)).sum(at::kDouble)
               : at::Tensor();
  }

  at::Tensor predict(const TensorMap& batch) override {
    const at::Tensor raw = classifier_->forward(batch.at(kInputs));
    return log_temperature_.defined() ? raw / log_temperature_.exp() : raw;
  }

  void begin(TrainingState& state) override { state.track("loss", *loss_); }

 private:
  double smoothing_;
  at::Tensor class_weights_;
  std::shared_ptr<torch::nn::Module> loss_ =
      register_module("loss", std::make_shared<torch::nn::Module>());
  std::shared_ptr<Classifier> classifier_;
  at::Tensor log_temperature_;
};

}  // namespace

Metrics TaskWithClasses::metrics() const {
  using Make = Metric (*)(std::int64_t);
  const std::map<std::string, Make> makers{{"top_k", top_k_accuracy},
                                           {"precision", precision},
                                           {"recall", recall},
                                           {"f1", f1},
                                           {"confusion_matrix", confusion_matrix}};
  Metrics all{{"loss", cross_entropy()}, {"accuracy", accuracy()}};
  for (const std::string& name : eval_.metrics)
    all.emplace(name, makers.at(name)(name == "top_k" ? eval_.top_k : classes_));
  return all;
}

std::shared_ptr<Task> make_classification(const TaskRequest& request) {
  return std::make_shared<Classification>(request);
}

}  // namespace dtrain::detail
