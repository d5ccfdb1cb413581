#pragma once

#include <memory>

#include "dtrain/nn/batch_norm.h"

namespace dtrain::detail {

/// BatchNorm's passes over one input. Per-channel arguments and results are float64.
class NormPasses {
 public:
  /// Our own kernels where `has_kernels_for(input)`, else LibTorch's operators.
  static std::shared_ptr<NormPasses> make(const at::Tensor& input, AfterNorm after);

  static bool has_kernels_for(const at::Tensor& input);

  /// How much of `wanted` the passes over `input` can do themselves.
  static AfterNorm fusable(const at::Tensor& input, AfterNorm wanted);

  virtual ~NormPasses() = default;

  /// [2, channels]: the sums of x and of its square.
  virtual at::Tensor moments(const at::Tensor& x) = 0;
  virtual at::Tensor normalize(const at::Tensor& x, const at::Tensor& scale,
                               const at::Tensor& shift) = 0;

  /// After `normalize`. [2, channels]: the sums of the gradient, and of it times x.
  virtual at::Tensor gradient_moments(const at::Tensor& x, const at::Tensor& dy) = 0;

  /// After `gradient_moments`. The gradient times the scale, plus x * slope + offset.
  virtual at::Tensor input_gradient(const at::Tensor& x, const at::Tensor& slope,
                                    const at::Tensor& offset) = 0;
};

}  // namespace dtrain::detail
