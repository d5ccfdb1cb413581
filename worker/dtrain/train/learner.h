#pragma once

#include "dtrain/data/loader.h"
#include "dtrain/distributed/ddp.h"
#include "dtrain/optim/mixed_precision.h"
#include "dtrain/train/objective.h"

namespace dtrain::detail {

/// The weights, and how a batch changes them.
class Learner {
 public:
  explicit Learner(const ObjectiveRequest& request);

  void track_in(TrainingState& state);

  /// One optimizer step, counting from 0. Returns the sum of this rank's losses.
  at::Tensor learn(const LoadedBatch& batch, std::int64_t step, double learning_rate);

  Evaluation evaluate(const Dataset& data, const EvaluateOptions& options);

  const Objective& objective() const { return ddp_.module(); }

 private:
  at::Tensor backward(const LoadedBatch& batch, std::int64_t part, std::int64_t step);

  const Config& config_;
  Group group_;
  at::Generator generator_;
  DistributedDataParallel<Objective> ddp_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
  LossScaler scaler_;
};

}  // namespace dtrain::detail
