#include <cmath>

#include "dtrain/error.h"
#include "dtrain/tasks/built_in.h"

namespace dtrain::detail {
namespace {

/// The model learns standardised targets, which the loss is of. The other figures, and what it
/// predicts, are in the targets' own units.
class Regression final : public Task {
 public:
  explicit Regression(const TaskRequest& request)
      : network_(register_module("model", model_for(request, request.description.outputs))) {
    model = network_;
    std::vector<double> scales;
    for (const Column& target : request.description.targets)
      scales.insert(scales.end(), {target.mean, target.deviation});
    const at::Tensor both =
        at::tensor(scales, at::kDouble).view({-1, 2}).to(request.group.device());
    mean_ = both.select(1, 0);
    deviation_ = both.select(1, 1);
  }

  at::Tensor forward(const TensorMap& batch) override {
    const auto [outputs, targets] = judge(batch);
    return at::mse_loss(outputs, targets, at::Reduction::Sum) / targets.size(1);
  }

  Judged judge(const TensorMap& batch) override {
    return {standardised_outputs(batch), batch.at(kTargets)};
  }
  at::Tensor predict(const TensorMap& batch) override {
    return (standardised_outputs(batch) * deviation_) + mean_;
  }

  Metrics metrics() const override {
    const at::Tensor deviation = deviation_.cpu();
    const auto metric = [&](const std::function<at::Tensor(const at::Tensor& means)>& conclude) {
      return Metric({5, deviation.numel()}, sum_errors, [conclude](const at::Tensor& sums) {
        return conclude(sums / sums[kCount]).item<double>();
      });
    };
    return {
        {"loss", metric([](const at::Tensor& means) { return means[kSquaredError].mean(); })},
        {"rmse", metric([=](const at::Tensor& means) {
           return (means[kSquaredError] * deviation.square()).mean().sqrt();
         })},
        {"mae",
         metric([=](const at::Tensor& means) { return (means[kError] * deviation).mean(); })},
        {"r2", metric([](const at::Tensor& means) {
           return (1 - (means[kSquaredError] / (means[kSquaredTarget] - means[kTarget].square())))
               .mean();
         })}};
  }

 private:
  enum Sum { kCount, kError, kSquaredError, kTarget, kSquaredTarget };

  static at::Tensor sum_errors(const at::Tensor& outputs, const at::Tensor& targets) {
    const at::Tensor wanted = targets.to(at::kDouble);
    const at::Tensor error = (outputs - wanted).abs();
    return at::stack({at::ones_like(error), error, error.square(), wanted, wanted.square()}).sum(1);
  }

  at::Tensor standardised_outputs(const TensorMap& batch) const {
    at::Tensor outputs = network_->forward(batch.at(kInputs));
    if (outputs.size(1) == mean_.numel()) return outputs;
    throw InputError(c10::str("the model gives ", outputs.size(1),
                              " numbers for a sample, but the data has ", mean_.numel()));
  }

  std::shared_ptr<Classifier> network_;
  at::Tensor mean_;
  at::Tensor deviation_;
};

}  // namespace

std::shared_ptr<Task> make_regression(const TaskRequest& request) {
  return std::make_shared<Regression>(request);
}

}  // namespace dtrain::detail
