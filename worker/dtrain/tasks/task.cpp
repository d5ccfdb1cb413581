#include "dtrain/error.h"
#include "dtrain/tasks/built_in.h"

namespace dtrain {

Metrics Task::metrics() const { return {{"loss", ratio_of_sums()}}; }

Judged Task::judge(const TensorMap& batch) {
  const at::Tensor loss = forward(batch);
  const at::Tensor counted = weight(batch);
  return {loss, counted.defined() ? counted : at::full_like(loss, batch.begin()->second.size(0))};
}

at::Tensor Task::predict(const TensorMap& /*batch*/) {
  throw InputError("this task makes no predictions");
}

std::shared_ptr<Classifier> detail::model_for(const TaskRequest& request, std::int64_t outputs) {
  return make_model(request.config.model, request.sample_shape, outputs, request.group.device());
}

std::shared_ptr<Task> make_task(const TaskRequest& request) {
  const Config& config = request.config;
  if (config.model.name == ModelName::kGpt) return detail::make_language_modelling(request);
  if (config.loss.name == LossName::kMse) return detail::make_regression(request);
  return config.loss.has_teacher() ? detail::make_distillation(request)
                                   : detail::make_classification(request);
}

Evaluation evaluate_task(Task& task, const Dataset& data, const Group& group,
                         const EvaluateOptions& options) {
  task.prepare_to_evaluate(options);
  EvaluateOptions with_metrics = options;
  with_metrics.metrics.merge(task.metrics());
  return evaluate_batches([&](const TensorMap& batch) { return task.judge(batch); }, data, group,
                          with_metrics);
}

}  // namespace dtrain
