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

inline at::ScalarType type_for(GradCompression compression) {
  return compression == GradCompression::kFp16 ? at::kHalf : at::kBFloat16;
}

/// Throws the InputError for a backward pass that did not reach every parameter.
[[noreturn]] void refuse_unused(const std::vector<std::string>& names,
                                const std::vector<bool>& was_reached, const Group& group,
                                bool were_sought);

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

 private:
  class Hook;

  template <class... Later>
  GradientReducer(const TrainableParameters& parameters, const Group& group,
                  const DdpOptions& options, const std::tuple<Later...>& later);

  std::vector<std::string> names_;
  Group group_;
};

}  // namespace dtrain::detail
