#pragma once

#include <memory>
#include <vector>

#include <torch/optim/optimizer.h>

#include "dtrain/distributed/group.h"
#include "dtrain/distributed/shards.h"

namespace dtrain {

/// ZeRO: each rank updates only its share of every parameter, and so keeps only that share of the
/// optimizer's state. The weights are those that `inner` would reach alone.
///
/// `inner` must treat each element by itself, as SGD, Adam and AdamW do, and must not have stepped
/// yet. Use only this object afterwards: its parameter groups and their options are the ones that
/// count.
class ZeroOptimizer : public torch::optim::Optimizer, public detail::ShardedOptimizer {
 public:
  ZeroOptimizer(std::shared_ptr<torch::optim::Optimizer> inner, Group group);

  /// A collective, after which every rank has all the new weights.
  at::Tensor step(LossClosure closure = nullptr) override;

  const Group& group() const override { return group_; }

  /// Holds the state. Its parameters are this rank's shares, in the same groups and order.
  torch::optim::Optimizer& inner() const { return *inner_; }

 private:
  void hand_shares_to_inner();
  void exchange_weights();

  std::shared_ptr<torch::optim::Optimizer> inner_;
  Group group_;
};

}  // namespace dtrain
