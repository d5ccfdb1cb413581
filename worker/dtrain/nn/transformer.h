#pragma once

#include <ATen/core/Tensor.h>

// The parts of a language model that have kernels of our own for float32 on the CPU. Anything else
// goes to LibTorch's operators. They cannot be differentiated twice.
namespace dtrain::detail {

/// From [samples, length, 3 * width] queries, keys and values to [samples, length, width].
at::Tensor causal_attention(const at::Tensor& qkv, std::int64_t heads);

/// GELU in the approximation that GPT-2 uses.
at::Tensor tanh_gelu(const at::Tensor& x);

/// The sum of the cross-entropies of [tokens, vocabulary] scores. Negative targets do not count.
at::Tensor token_loss(const at::Tensor& scores, const at::Tensor& targets);

}  // namespace dtrain::detail
