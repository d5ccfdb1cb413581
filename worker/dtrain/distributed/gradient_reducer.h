#pragma once

#include <string>
#include <tuple>
#include <vector>

#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "dtrain/distributed/ddp.h"

namespace dtrain::detail {

struct TrainableParameters {
  std::vector<std::string> names;
  std::vector<at::Tensor> tensors;
  std::vector<bool> is_sparse;
};

/// c10d's Reducer, with gradients that live in its buckets, and buckets that never change.
///
/// Python's DDP re-forms them after the first step. Gloo's order of summation depends on a
/// gradient's place in its bucket, so the first step after a resume would round differently.
class GradientReducer : public c10d::Reducer {
 public:
  GradientReducer(const TrainableParameters& parameters, const Group& group,
                  const DdpOptions& options);

  void expect_backward(const std::vector<at::Tensor>& outputs);

  /// After a backward pass. Throws InputError naming the parameters that it did not reach.
  void check_all_were_used();

  /// From now on each rank gets only its ZeRO share of each gradient, and zeros elsewhere.
  void reduce_to_owners();

 private:
  class Hook;

  template <class... Later>
  GradientReducer(const TrainableParameters& parameters, const Group& group,
                  const DdpOptions& options, const std::tuple<Later...>& later);

  Hook& hook();

  std::vector<std::string> names_;
  Group group_;
  GradCompression compression_;
  Hook* hook_ = nullptr;
};

}  // namespace dtrain::detail
