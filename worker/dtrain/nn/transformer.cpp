#include "dtrain/nn/transformer.h"

#include <cmath>

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>

#include "dtrain/nn/products.h"
#include "dtrain/nn/transformer_kernels.h"

namespace dtrain::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Calls `pass(row, offset)` for each row of a contiguous tensor. Threads share whole rows, so
/// their number changes no result.
template <class Pass>
void for_each_row(const at::Tensor& x, const Pass& pass) {
  const std::int64_t width = x.size(-1);
  at::parallel_for(0, x.numel() / width, 1 + (at::internal::GRAIN_SIZE / width),
                   [&](std::int64_t begin, std::int64_t end) {
                     for (std::int64_t row = begin; row < end; ++row) pass(row, row * width);
                   });
}

float* floats_of(const at::Tensor& x) { return static_cast<float*>(x.data_ptr()); }

struct GeluFunction : torch::autograd::Function<GeluFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x) {
    context->save_for_backward({x});
    at::Tensor y = at::empty_like(x);
    for_each_row(x, [&](std::int64_t, std::int64_t at) {
      kernels::gelu(floats_of(x) + at, x.size(-1), floats_of(y) + at);
    });
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor x = context->get_saved_variables()[0];
    const at::Tensor dy = gradients[0].contiguous();
    const at::Tensor dx = at::empty_like(x);
    for_each_row(x, [&](std::int64_t, std::int64_t at) {
      kernels::gelu_gradient(floats_of(x) + at, floats_of(dy) + at, x.size(-1), floats_of(dx) + at);
    });
    return {dx};
  }
};

/// The gradient is formed at once, as it is the softmax less 1 at the target.
struct TokenLossFunction : torch::autograd::Function<TokenLossFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& scores,
                            const at::Tensor& targets) {
    const at::Tensor gradient = at::empty_like(scores);
    const at::Tensor losses = at::zeros({scores.size(0)}, at::kDouble);
    for_each_row(scores, [&](std::int64_t row, std::int64_t at) {
      const std::int64_t target = targets.const_data_ptr<std::int64_t>()[row];
      float* const chances = floats_of(gradient) + at;
      TORCH_CHECK(target < scores.size(1), "the token ", target, " is beyond the vocabulary");
      if (target < 0) return void(std::fill_n(chances, scores.size(1), 0));
      losses.data_ptr<double>()[row] =
          kernels::softmax(floats_of(scores) + at, scores.size(1), 1, chances) -
          floats_of(scores)[at + target];
      chances[target] -= 1;
    });
    context->save_for_backward({gradient});
    return losses.sum().to(at::kFloat);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {context->get_saved_variables()[0].mul_(gradients[0]), {}};
  }
};

/// [3, samples, heads, length, width of a head], or with 1 in place of 3. A view.
at::Tensor split_heads(const at::Tensor& x, std::int64_t parts, std::int64_t heads) {
  return x.unflatten(2, {parts, heads, x.size(2) / parts / heads}).permute({2, 0, 3, 1, 4});
}

/// Keeps the attention weights, which for short sequences is faster than computing them twice.
/// Queries go in blocks, each of which meets only the keys up to its own end.
struct AttentionFunction : torch::autograd::Function<AttentionFunction> {
  static constexpr std::int64_t kBlock = 64;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& qkv, std::int64_t heads) {
    const at::Tensor parts = split_heads(qkv, 3, heads).contiguous().flatten(1, 2);
    const float scale = scale_for(parts);
    at::Tensor result = qkv.new_empty({qkv.size(0), qkv.size(1), qkv.size(2) / 3});
    const at::Tensor into = split_heads(result, 1, heads)[0];
    variable_list saved{parts};
    for (std::int64_t begin = 0; begin < qkv.size(1); begin += kBlock) {
      const std::int64_t end = std::min(begin + kBlock, qkv.size(1));
      const at::Tensor weights =
          product(parts[0].slice(1, begin, end), parts[1].slice(1, 0, end).mT());
      for_each_row(weights, [&](std::int64_t row, std::int64_t at) {
        float* const first = floats_of(weights) + at;
        std::fill(first + begin + (row % (end - begin)) + 1, first + end, -1e30F);  // a weight of 0
        kernels::softmax(first, end, scale, first);
      });
      into.slice(2, begin, end)
          .copy_(product(weights, parts[2].slice(1, 0, end)).unflatten(0, {-1, heads}));
      saved.push_back(weights);
    }
    context->save_for_backward(saved);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& parts = saved[0];
    const std::int64_t heads = parts.size(1) / gradients[0].size(0);
    const at::Tensor all_dy = split_heads(gradients[0], 1, heads).contiguous().flatten(0, 2);
    const float scale = scale_for(parts);
    const at::Tensor result =
        all_dy.new_empty({gradients[0].size(0), parts.size(2), 3 * gradients[0].size(2)});
    const at::Tensor into = split_heads(result, 3, heads);
    // The last block meets every key, so it goes first and the others add to it.
    for (auto block = std::ssize(saved) - 1; block > 0; --block) {
      const at::Tensor& weights = saved[block];
      const std::int64_t end = weights.size(2);
      const std::int64_t begin = end - weights.size(1);
      const at::Tensor dy = all_dy.slice(1, begin, end);
      const at::Tensor scores = product(dy, parts[2].slice(1, 0, end).mT());
      for_each_row(scores, [&](std::int64_t, std::int64_t at) {
        kernels::softmax_gradient(floats_of(weights) + at, end, scale, floats_of(scores) + at);
      });
      const auto put = [&](int part, std::int64_t first, const at::Tensor& gradient) {
        const at::Tensor place = into[part].slice(2, first, end);
        part > 0 && end < parts.size(2) ? place.add_(gradient.view_as(place))
                                        : place.copy_(gradient.view_as(place));
      };
      put(0, begin, product(scores, parts[1].slice(1, 0, end)));
      put(1, 0, product(scores.mT(), parts[0].slice(1, begin, end)));
      put(2, 0, product(weights.mT(), dy));
    }
    return {result, {}};
  }

 private:
  static float scale_for(const at::Tensor& parts) {
    return 1 / std::sqrt(static_cast<float>(parts.size(3)));
  }
};

}  // namespace

at::Tensor causal_attention(const at::Tensor& qkv, std::int64_t heads) {
  constexpr std::int64_t kLongestKeptWhole = 256;
  if (is_for_own_kernels(qkv) && qkv.size(1) <= kLongestKeptWhole)
    return AttentionFunction::apply(qkv, heads);
  const auto parts = split_heads(qkv, 3, heads).unbind();
  // The fused kernels do not take an empty batch.
  const at::Tensor mixed = qkv.size(0) == 0
                               ? parts[2]
                               : at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {},
                                                                  0, /*is_causal=*/true);
  return mixed.transpose(1, 2).flatten(2);
}

at::Tensor tanh_gelu(const at::Tensor& x) {
  return is_for_own_kernels(x) ? GeluFunction::apply(x.contiguous()) : at::gelu(x, "tanh");
}

at::Tensor token_loss(const at::Tensor& scores, const at::Tensor& targets) {
  if (is_for_own_kernels(scores))
    return TokenLossFunction::apply(scores.contiguous(), targets.contiguous());
  return at::cross_entropy_loss(scores, targets.clamp_min(-1), {}, at::Reduction::Sum,
                                /*ignore_index=*/-1);
}

}  // namespace dtrain::detail
