#pragma once

#include <memory>

#include "dtrain/checkpoint/training_state.h"
#include "dtrain/metrics/evaluate.h"
#include "dtrain/models/models.h"

namespace dtrain::detail {

/// A model together with its loss, so that DDP and the optimizer see the parameters of both.
class Objective : public torch::nn::Module {
 public:
  /// The sum of the samples' losses. `step` counts from 0.
  virtual at::Tensor forward(const at::Tensor& inputs, const at::Tensor& targets,
                             std::int64_t step) = 0;

  /// Once all ranks have the same weights.
  virtual void begin(TrainingState& state) = 0;

  virtual void after_update(std::int64_t /*step*/) {}

  /// What gives the class scores in an evaluation. A collective.
  virtual Predict predictor(const EvaluateOptions& options) = 0;

  std::shared_ptr<Classifier> model;
};

struct ObjectiveRequest {
  const Config& config;
  Dataset plain_train;  ///< Without augmentation.
  std::int64_t classes;
  std::int64_t total_steps;
  Group group;
  Group norm_group;
};

/// Draws its initial weights from the default generator.
std::shared_ptr<Objective> make_objective(const ObjectiveRequest& request);

}  // namespace dtrain::detail
