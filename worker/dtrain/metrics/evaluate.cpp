#include "dtrain/metrics/evaluate.h"

#include <cmath>

#include <ATen/core/grad_mode.h>

#include "dtrain/error.h"
#include "dtrain/runtime/liveness.h"

namespace dtrain {
namespace {

at::Tensor unit_rows(const at::Tensor& rows) {
  const at::Tensor wide = rows.to(at::kFloat);
  return wide / wide.norm(2, 1, /*keepdim=*/true).clamp_min(1e-12);
}

}  // namespace

void detail::for_each_batch(const Dataset& data, const Group& group, const EvaluateOptions& options,
                            const std::function<void(const LoadedTensors&)>& visit) {
  const at::NoGradGuard no_grad;
  TensorLoader loader(data,
                      {.batch_size = std::max<std::int64_t>(options.batch_size, group.size()),
                       .shuffle = false,
                       .workers = options.workers},
                      group);
  for (const LoadedTensors& batch : loader) {
    report_phase(Phase::kEvaluating);
    visit(batch);
  }
  report_phase(Phase::kWaiting);
}

Evaluation evaluate_batches(const std::function<Judged(const TensorMap&)>& judge,
                            const Dataset& data, const Group& group,
                            const EvaluateOptions& options) {
  Metrics metrics = options.metrics;
  if (!metrics.contains("loss")) throw InputError("an evaluation needs a metric named loss");
  for (auto& entry : metrics) entry.second.reset();
  detail::for_each_batch(data, group, options, [&](const LoadedTensors& batch) {
    if (batch.shard.indices.numel() == 0) return;
    const auto [outputs, targets] = judge(batch.tensors);
    for (auto& entry : metrics) entry.second.update(outputs, targets);
  });
  Evaluation evaluation{.accuracy = std::nan(""), .samples = data.size()};
  evaluation.loss = metrics.extract("loss").mapped().compute(group);
  if (const auto correct = metrics.extract("accuracy"))
    evaluation.accuracy = correct.mapped().compute(group);
  for (const auto& [name, metric] : metrics) {
    evaluation.figures[name] = metric.compute(group);
    evaluation.totals[name] = metric.totals(group);
  }
  return evaluation;
}

Evaluation evaluate(const Predict& predict, const Dataset& data, const Group& group,
                    const EvaluateOptions& options) {
  // The caller's metrics are figures of their own, even if they have the names of these two.
  constexpr const char* kCallers = "caller's ";
  EvaluateOptions of_classes{
      options.batch_size, options.workers, {{"loss", cross_entropy()}, {"accuracy", accuracy()}}};
  for (const auto& [name, metric] : options.metrics)
    of_classes.metrics.emplace(kCallers + name, metric);
  const Evaluation all = evaluate_batches(
      [&](const TensorMap& batch) {
        return Judged{predict(batch.at(kInputs)), batch.at(kTargets)};
      },
      data, group, of_classes);
  Evaluation evaluation{all.loss, all.accuracy, all.samples};
  for (const auto& [name, metric] : options.metrics) {
    evaluation.figures[name] = all.figures.at(kCallers + name);
    evaluation.totals[name] = all.totals.at(kCallers + name);
  }
  return evaluation;
}

Predict knn_classifier(const Predict& features, const Dataset& bank, const KnnOptions& knn,
                       const Group& group, const EvaluateOptions& options) {
  std::vector<at::Tensor> own_points;
  std::vector<at::Tensor> own_labels;
  detail::for_each_batch(bank, group, options, [&](const LoadedTensors& batch) {
    own_points.push_back(unit_rows(features(batch.tensors.at(kInputs))));
    own_labels.push_back(batch.tensors.at(kTargets));
  });
  const at::Tensor points = at::cat(group.all_gather(at::cat(own_points)));
  const at::Tensor labels = at::cat(group.all_gather(at::cat(own_labels)));
  return [=](const at::Tensor& inputs) {
    const auto [cosines, nearest] = unit_rows(features(inputs))
                                        .mm(points.t())
                                        .topk(std::min(knn.neighbours, points.size(0)), 1);
    const at::Tensor votes =
        cosines.new_zeros({inputs.size(0), knn.classes})
            .scatter_add_(1, labels.take(nearest), (cosines / knn.temperature).softmax(1));
    return (votes + 1e-6).log();  // so that a class without votes has a finite loss
  };
}

}  // namespace dtrain
