// Our own CPU kernels, beside LibTorch's operators in double precision.
#include <torch/csrc/autograd/autograd.h>
#include <torch/utils.h>

#include "dtrain/nn/products.h"
#include "dtrain/nn/transformer.h"
#include "dtrain/nn/winograd.h"
#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

using Operands = std::vector<at::Tensor>;
using Operation = std::function<at::Tensor(const Operands&)>;

/// The largest error of the result or a gradient, as a share of its largest value.
double worst_error(const Operation& own, const Operation& reference, const Operands& inputs) {
  at::Tensor direction;
  const auto with_gradients = [&](const Operation& operation, at::ScalarType type) {
    Operands leaves;
    for (const at::Tensor& input : inputs)
      leaves.push_back(input.to(type).detach().requires_grad_());
    const at::Tensor result = operation(leaves);
    if (!direction.defined()) direction = at::randn_like(result);
    Operands all = torch::autograd::grad({result}, leaves, {direction.to(type)});
    all.push_back(result);
    return all;
  };
  const Operands found = with_gradients(own, at::kFloat);
  const Operands expected = with_gradients(reference, at::kDouble);
  Operands errors;
  for (std::size_t i = 0; i < found.size(); ++i)
    errors.push_back((found[i] - expected[i]).abs().max() /
                     expected[i].abs().max().clamp_min(1e-30));
  return at::stack(errors).max().item<double>();
}

TEST(Kernels, AffineTakesWeightsInEitherLayout) {
  torch::manual_seed(1);
  const Operation own = [](const Operands& x) {
    return detail::affine(x[0], x[1], x.size() > 2 ? x[2] : at::Tensor());
  };
  const Operation reference = [](const Operands& x) {
    return x[0].matmul(x[1]) + (x.size() > 2 ? x[2] : at::zeros({}));
  };
  for (const at::Tensor& weight : {at::randn({130, 127}), at::randn({127, 130}).t()}) {
    EXPECT_LT(worst_error(own, reference, {at::randn({3, 23, 130}), weight, at::randn({127})}),
              3e-6);
    EXPECT_LT(worst_error(own, reference, {at::randn({70, 130}), weight}), 3e-6);
  }
}

TEST(Kernels, WinogradIsAConvolutionForAnySize) {
  torch::manual_seed(2);
  const Operation own = [](const Operands& x) { return detail::winograd_convolution(x[0], x[1]); };
  const Operation reference = [](const Operands& x) {
    return at::conv2d(x[0], x[1], {}, {1, 1}, at::IntArrayRef{1, 1});
  };
  for (const auto& [images, height, width] : {std::tuple(1, 12, 12), {15, 14, 13}, {3, 31, 40}}) {
    const Operands inputs{at::randn({images, 16, height, width}), at::randn({32, 16, 3, 3})};
    ASSERT_TRUE(detail::suits_winograd(inputs[0], inputs[1]));
    EXPECT_LT(worst_error(own, reference, inputs), 3e-5) << height << " x " << width;
  }
}

TEST(Kernels, ThePartsOfALanguageModel) {
  torch::manual_seed(3);
  const Operation gelu = [](const Operands& x) { return detail::tanh_gelu(x[0]); };
  EXPECT_LT(worst_error(gelu, gelu, {at::randn({7, 333}) * 4}), 2e-6);
  EXPECT_LT(worst_error(gelu, gelu, {at::tensor({-1e4F, -50.0F, 0.0F, 50.0F, 1e4F})}), 1e-6);

  const Operation attention = [](const Operands& x) { return detail::causal_attention(x[0], 2); };
  for (const std::int64_t length : {1, 5, 37, 100, 128})
    EXPECT_LT(worst_error(attention, attention, {at::randn({3, length, 3 * 64})}), 3e-6) << length;

  const at::Tensor targets = at::arange(40) * 7 % 51 - 1;
  const Operation loss = [&](const Operands& x) { return detail::token_loss(x[0], targets); };
  for (const double spread : {1, 100})
    EXPECT_LT(worst_error(loss, loss, {at::randn({40, 50}) * spread}), 2e-6);
  EXPECT_TRUE(loss({at::zeros({40, 50}).index_fill_(1, at::tensor({20L}), std::nan(""))})
                  .isnan()
                  .item<bool>());
}

}  // namespace
}  // namespace dtrain
