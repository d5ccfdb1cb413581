#pragma once

#include <ATen/core/Tensor.h>

namespace dtrain::detail {

/// Whether `winograd_convolution` takes these, and is faster than LibTorch's for them. The number
/// of images plays no part, so that it is the same choice on any number of ranks.
bool suits_winograd(const at::Tensor& images, const at::Tensor& weight);

/// A 3x3 convolution with a stride and a padding of 1, in a quarter of the multiplications. It
/// rounds about ten times as coarsely as a direct one, and cannot be differentiated twice.
at::Tensor winograd_convolution(const at::Tensor& images, const at::Tensor& weight);

}  // namespace dtrain::detail
