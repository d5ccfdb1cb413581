#include "dtrain/metrics/evaluate.h"

#include <ATen/core/grad_mode.h>

#include "dtrain/data/loader.h"
#include "dtrain/runtime/liveness.h"

namespace dtrain {
namespace {

template <class Visit>
void for_each_batch(const Dataset& data, const Group& group, const EvaluateOptions& options,
                    const Visit& visit) {
  const at::NoGradGuard no_grad;
  DataLoader loader(data,
                    {.batch_size = std::max<std::int64_t>(options.batch_size, group.size()),
                     .shuffle = false,
                     .workers = options.workers},
                    group);
  for (const LoadedBatch& batch : loader) {
    report_phase(Phase::kEvaluating);
    visit(batch);
  }
  report_phase(Phase::kWaiting);
}

at::Tensor unit_rows(const at::Tensor& rows) {
  const at::Tensor wide = rows.to(at::kFloat);
  return wide / wide.norm(2, 1, /*keepdim=*/true).clamp_min(1e-12);
}

}  // namespace

Evaluation evaluate(const Predict& predict, const Dataset& data, const Group& group,
                    const EvaluateOptions& options) {
  Metric loss = cross_entropy();
  Metric correct = accuracy();
  std::map<std::string, Metric> more = options.metrics;
  for (auto& entry : more) entry.second.reset();
  for_each_batch(data, group, options, [&](const LoadedBatch& batch) {
    if (batch.target.numel() == 0) return;
    const at::Tensor scores = predict(batch.data);
    loss.update(scores, batch.target);
    correct.update(scores, batch.target);
    for (auto& entry : more) entry.second.update(scores, batch.target);
  });
  Evaluation evaluation{.loss = loss.compute(group),
                        .accuracy = correct.compute(group),
                        .samples = correct.totals(group)[1].item<std::int64_t>()};
  for (const auto& [name, metric] : more) {
    evaluation.figures[name] = metric.compute(group);
    evaluation.totals[name] = metric.totals(group);
  }
  return evaluation;
}

Predict knn_classifier(const Predict& features, const Dataset& bank, const KnnOptions& knn,
                       const Group& group, const EvaluateOptions& options) {
  std::vector<at::Tensor> own_points;
  std::vector<at::Tensor> own_labels;
  for_each_batch(bank, group, options, [&](const LoadedBatch& batch) {
    own_points.push_back(unit_rows(features(batch.data)));
    own_labels.push_back(batch.target);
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
