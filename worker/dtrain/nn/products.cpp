#include "dtrain/nn/products.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

namespace at::native {
// LibTorch exports this but installs no header for it. Being weak, it is null where it is lacking.
[[gnu::weak]] void mkldnn_matmul(const Tensor& left, const Tensor& right, const Tensor& result,
                                 float beta, float alpha);
}  // namespace at::native

namespace dtrain::detail {
namespace {

bool is_large(const at::Tensor& left, const at::Tensor& right) {
  // Below this many multiplications, setting oneDNN up costs more than it saves.
  constexpr std::int64_t kFewest = 1 << 20;
  return is_for_own_kernels(left) && is_for_own_kernels(right) &&
         left.numel() * right.size(-1) >= kFewest;
}

at::Tensor onednn_product(const at::Tensor& left, const at::Tensor& right) {
  std::vector<std::int64_t> shape = left.sizes().vec();
  shape.back() = right.size(-1);
  at::Tensor result = left.new_empty(shape);
  at::native::mkldnn_matmul(left, right, result, 0, 1);
  return result;
}

// LibTorch refuses on a CPU without AVX-512, where oneDNN would be no faster. The function is not
// public, so its answer is checked too.
bool onednn_works() try {
  const at::Tensor x = at::arange(24, at::kFloat).view({2, 3, 4});
  return &at::native::mkldnn_matmul != nullptr &&
         onednn_product(x.mT(), x).equal(x.mT().matmul(x)) &&
         onednn_product(x, x.mT()).equal(x.matmul(x.mT()));
} catch (const std::exception&) {
  return false;
}

bool has_onednn() {
  static const bool kWorks = onednn_works();
  return kWorks && at::globalContext().userEnabledMkldnn();
}

struct AffineFunction : torch::autograd::Function<AffineFunction> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
    context->save_for_backward({x, weight});
    context->saved_data["has_bias"] = bias.has_value();
    if (!bias) return product(x, weight);
    return has_onednn() ? product(x, weight).add_(*bias) : at::addmm(*bias, x, weight);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto saved = context->get_saved_variables();
    const auto [x, weight, dy] = std::tie(saved[0], saved[1], gradients[0]);
    torch::autograd::variable_list result(3);
    if (context->needs_input_grad(0)) result[0] = product(dy, weight.t());
    // A gradient that is laid out as its weight is becomes the weight's own without a copy.
    if (context->needs_input_grad(1))
      result[1] = weight.is_contiguous() ? product(x.t(), dy) : product(dy.t(), x).t();
    if (context->saved_data["has_bias"].toBool()) result[2] = dy.sum(0);
    return result;
  }
};

}  // namespace

bool is_for_own_kernels(const at::Tensor& x) {
  return x.is_cpu() && x.scalar_type() == at::kFloat && x.numel() > 0 &&
         !at::autocast::is_autocast_enabled(at::kCPU);
}

at::Tensor product(const at::Tensor& left, const at::Tensor& right) {
  const bool is_for_onednn = !at::GradMode::is_enabled() && is_large(left, right) && has_onednn();
  return is_for_onednn ? onednn_product(left, right) : left.matmul(right);
}

at::Tensor affine(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  if (!is_large(x, weight)) return at::linear(x, weight.t(), bias);
  const auto added = bias.defined() ? std::optional(bias) : std::nullopt;
  if (x.dim() == 2) return AffineFunction::apply(x, weight, added);
  return AffineFunction::apply(x.flatten(0, -2), weight, added)
      .unflatten(0, x.sizes().slice(0, x.dim() - 1));
}

}  // namespace dtrain::detail
