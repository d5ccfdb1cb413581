#pragma once

#include <optional>

#include "dtrain/data/loader.h"
#include "dtrain/runtime/device.h"

namespace dtrain::detail {

/// A training step that is captured in a graph after a few batches, and replayed from then on. If
/// the capture fails, or the first replay differs from an eager step, all ranks go on eagerly.
class ReplayedStep {
 public:
  /// All that a step changes. The tensors are not copies.
  struct State {
    std::vector<at::Tensor> weights;
    std::vector<at::Tensor> others;
    std::vector<at::Generator> generators;
  };

  struct Parts {
    std::function<at::Tensor(const LoadedTensors&)> step;  ///< Returns the loss.
    std::function<State()> state;
    std::function<void()> abandon;  ///< After `step` has thrown.
    std::int64_t batch_size = 0;    ///< A batch of another size is run eagerly.
    bool must_be_exact = false;
  };

  ReplayedStep(std::unique_ptr<DeviceGraph> graph, Parts parts, Group group)
      : graph_(std::move(graph)), parts_(std::move(parts)), group_(std::move(group)) {}

  /// A collective. Returns the loss.
  at::Tensor run(const LoadedTensors& batch);

 private:
  void capture(const LoadedTensors& batch);
  at::Tensor replay(const LoadedTensors& batch);
  at::Tensor replay_and_compare(const LoadedTensors& batch);

  /// If any rank has a `problem`, all drop the graph. Returns whether they did.
  bool give_up_on(const std::string& problem);

  std::unique_ptr<DeviceGraph> graph_;
  Parts parts_;
  Group group_;
  std::int64_t whole_batches_ = 0;
  LoadedTensors batch_;  // these two are the memory that the graph reads and writes
  at::Tensor loss_;
};

}  // namespace dtrain::detail
