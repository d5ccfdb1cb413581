#pragma once

#include <ATen/core/Tensor.h>

namespace dtrain::detail {

/// `x` times `weight`, which is [in, out], plus `bias` if that is defined. On a CPU with AVX-512,
/// large products go to oneDNN, which is faster there than the BLAS that LibTorch would use.
at::Tensor affine(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {});

/// The same choice for two matrices or two batches of them, without gradients.
at::Tensor product(const at::Tensor& left, const at::Tensor& right);

/// Whether our own CPU kernels can take `x`: it is float32 and not empty, and autocast is off.
bool is_for_own_kernels(const at::Tensor& x);

}  // namespace dtrain::detail
