#pragma once

#include <memory>

#include "dtrain/checkpoint/training_state.h"
#include "dtrain/data/description.h"
#include "dtrain/metrics/evaluate.h"

namespace dtrain {

/// What is learnt from batches of named tensors: a model with its loss and its metrics. Register
/// the model as a submodule. A batch is this rank's part, on its device, and may have no rows.
class Task : public torch::nn::Module {
 public:
  /// The sum of the losses in `batch`.
  virtual at::Tensor forward(const TensorMap& batch) = 0;

  /// How much that sum stands for, such as a number of tokens; undefined for the number of samples.
  /// A step follows the sum of all ranks' losses over the sum of their weights.
  virtual at::Tensor weight(const TensorMap& /*batch*/) const { return {}; }

  /// The figures of an evaluation, with "loss" among them, and what they get from each batch. By
  /// default there is only the loss, from `forward` and `weight`.
  virtual Metrics metrics() const;
  virtual Judged judge(const TensorMap& batch);

  /// For `dtrain predict`: a row of class scores, or of numbers in the targets' units, for each
  /// sample.
  virtual at::Tensor predict(const TensorMap& batch);

  /// A collective before `judge` or `predict` is called on a series of batches.
  virtual void prepare_to_evaluate(const EvaluateOptions& /*options*/) {}

  /// Once all ranks have the same weights. Track here what is to be saved besides `model`.
  virtual void begin(TrainingState& /*state*/) {}

  /// `step` counts from 0. A CUDA graph repeats the device's work of `forward`, `weight` and
  /// `after_update` without calling them, so what changes by the step must be put in a tensor here.
  virtual void before_step(std::int64_t /*step*/) {}

  /// `was_applied` is a tensor of 1, or of 0 if the gradients overflowed and the step was skipped.
  virtual void after_update(const at::Tensor& /*was_applied*/) {}

  /// The tensors that a step changes, other than the task's parameters and buffers.
  virtual std::vector<at::Tensor> further_state() const { return {}; }

  /// What model.safetensors holds: `model`, or all of the task if that is null.
  torch::nn::Module& saved_model() { return model ? *model : *this; }
  std::shared_ptr<torch::nn::Module> model;
};

struct TaskRequest {
  const Config& config;
  DataDescription description;
  std::vector<std::int64_t> sample_shape;  ///< As the model gets it.
  std::optional<Dataset> train;            ///< Without augmentation.
  std::int64_t total_steps;
  Group group;
  Group norm_group;
};

/// It draws the initial weights from the default generator, which has been seeded.
using MakeTask = std::function<std::shared_ptr<Task>(const TaskRequest&)>;

/// The built-in task that the config names.
std::shared_ptr<Task> make_task(const TaskRequest& request);

/// The task's figures over all of `data`. It must be in evaluation mode. A collective.
Evaluation evaluate_task(Task& task, const Dataset& data, const Group& group = world(),
                         const EvaluateOptions& options = {});

}  // namespace dtrain
