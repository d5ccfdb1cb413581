#include "dtrain/metrics/evaluate.h"

#include <ATen/ATen.h>

#include "dtrain/data/sampler.h"
#include "dtrain/runtime/liveness.h"

namespace dtrain {

Evaluation evaluate(const std::function<at::Tensor(const at::Tensor&)>& predict,
                    const TensorDataset& data, const Group& group, std::int64_t batch_size) {
  report_phase(Phase::kEvaluating);
  const at::NoGradGuard no_grad;
  ShardedSampler sampler({.samples = data.size(),
                          .batch_size = batch_size,
                          .rank = group.rank(),
                          .world_size = group.size(),
                          .shuffle = false});
  const at::Tensor totals = at::zeros({3}, at::TensorOptions(group.device()).dtype(at::kDouble));
  const at::Tensor loss = totals[0];
  const at::Tensor correct = totals[1];
  const at::Tensor samples = totals[2];
  for (std::int64_t step = 0; step < sampler.steps_per_epoch(); ++step) {
    report_alive();
    const Batch batch = data.batch(sampler.next().indices);
    if (batch.targets.numel() == 0) continue;
    const at::Tensor targets = batch.targets.to(group.device());
    const at::Tensor scores = predict(batch.inputs.to(group.device()));
    loss.add_(at::cross_entropy_loss(scores.to(at::kDouble), targets, {}, at::Reduction::Sum));
    correct.add_(scores.argmax(1).eq(targets).sum());
    samples.add_(targets.numel());
  }
  report_phase(Phase::kWaiting);
  group.all_reduce(totals);
  return {.loss = (loss / samples).item<double>(),
          .accuracy = (correct / samples).item<double>(),
          .samples = samples.item<std::int64_t>()};
}

}  // namespace dtrain
