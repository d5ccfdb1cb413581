#pragma once

#include "dtrain/distributed/ddp.h"
#include "dtrain/optim/mixed_precision.h"
#include "dtrain/tasks/task.h"
#include "dtrain/train/replayed_step.h"

namespace dtrain::detail {

/// The weights, and how a batch changes them. No step waits for the device.
class Learner {
 public:
  /// `make_graph` is for `train.cuda_graph`.
  Learner(const TaskRequest& request, const MakeTask& make,
          const std::function<std::unique_ptr<DeviceGraph>(const at::Generator&)>& make_graph =
              make_device_graph);
  Learner(const Learner&) = delete;
  Learner& operator=(const Learner&) = delete;

  void track_in(TrainingState& state);

  /// One optimizer step, counting from 0. Returns this rank's part of the batch's mean loss, times
  /// the batch's samples.
  at::Tensor learn(const LoadedTensors& batch, std::int64_t step, double learning_rate);

  Evaluation evaluate(const Dataset& data, const EvaluateOptions& options);

  Task& task() const { return ddp_.module(); }

 private:
  at::Tensor take_step(const LoadedTensors& batch);
  at::Tensor backward(const LoadedTensors& batch, std::int64_t part, const at::Tensor& factor);
  ReplayedStep::State changing_state() const;

  const Config& config_;
  Group group_;
  at::Generator generator_;
  DistributedDataParallel<Task> ddp_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
  LossScaler scaler_;
  at::Tensor rate_;
  at::Tensor one_;
  std::optional<ReplayedStep> replayed_;  // last, so that a graph ends before its communicator
};

}  // namespace dtrain::detail
