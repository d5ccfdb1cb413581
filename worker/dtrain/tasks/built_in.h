#pragma once

#include "dtrain/models/models.h"
#include "dtrain/tasks/task.h"

namespace dtrain::detail {

/// The configured model, for the request's samples.
std::shared_ptr<Classifier> model_for(const TaskRequest& request, std::int64_t outputs);

/// A task whose `predict` gives class scores, by which it is judged.
class TaskWithClasses : public Task {
 public:
  explicit TaskWithClasses(const TaskRequest& request)
      : eval_(request.config.eval), classes_(request.description.outputs) {}

  Metrics metrics() const final;
  Judged judge(const TensorMap& batch) final { return {predict(batch), batch.at(kTargets)}; }

 private:
  EvalConfig eval_;
  std::int64_t classes_;
};

std::shared_ptr<Task> make_classification(const TaskRequest& request);
std::shared_ptr<Task> make_distillation(const TaskRequest& request);
std::shared_ptr<Task> make_regression(const TaskRequest& request);
std::shared_ptr<Task> make_language_modelling(const TaskRequest& request);

}  // namespace dtrain::detail
