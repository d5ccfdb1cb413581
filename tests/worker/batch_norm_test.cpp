#include <torch/nn/modules/batchnorm.h>
#include <torch/utils.h>

#include "dtrain/nn/sync_batch_norm.h"
#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

using test::distance;
using test::job_group;
using test::own_rows;

at::Tensor summed_over_ranks(const at::Tensor& tensor) {
  at::Tensor sum = tensor.clone();
  job_group().all_reduce(sum);
  return sum;
}

/// Runs `forward` on this rank's rows, beside LibTorch's operator on all rows in double precision.
template <class Layer, class Forward>
void expect_whole_batch_norm(Layer& layer, const at::Tensor& batch, AfterNorm after,
                             const Forward& forward) {
  layer.weight.detach().uniform_(-2, 2);
  layer.bias.detach().uniform_(-1, 1);
  const auto copy = [](const at::Tensor& tensor) {
    return tensor.detach().to(at::kDouble).contiguous().clone();
  };
  const at::Tensor all = copy(batch).requires_grad_();
  const at::Tensor weight = copy(layer.weight).requires_grad_();
  const at::Tensor bias = copy(layer.bias).requires_grad_();
  const at::Tensor mean = copy(layer.running_mean);
  const at::Tensor variance = copy(layer.running_var);
  const auto reference = [&](bool training) {
    at::Tensor y = at::batch_norm(all, weight, bias, mean, variance, training, 0.1, 1e-5, false);
    if (after != AfterNorm::kNothing) y = y.relu();
    return after == AfterNorm::kReluAndMaxPool2 ? at::max_pool2d(y, 2) : y;
  };
  const at::Tensor expected = reference(true);
  const at::Tensor upstream = at::randn(expected.sizes());
  expected.backward(upstream.to(at::kDouble));

  const at::Tensor own = own_rows(batch).detach().requires_grad_();
  const at::Tensor found = forward(own);
  found.backward(own_rows(upstream));
  EXPECT_LT(distance(found, own_rows(expected)), 1e-5);
  EXPECT_LT(distance(own.grad(), own_rows(all.grad())), 1e-5);
  EXPECT_LT(distance(summed_over_ranks(layer.weight.grad()), weight.grad()), 1e-4);
  EXPECT_LT(distance(summed_over_ranks(layer.bias.grad()), bias.grad()), 1e-4);
  EXPECT_LT(distance(layer.running_mean, mean), 1e-6);
  EXPECT_LT(distance(layer.running_var, variance), 1e-6);
  EXPECT_EQ(layer.num_batches_tracked.template item<int>(), 1);

  layer.eval();
  const at::NoGradGuard no_grad;
  EXPECT_LT(distance(forward(batch), reference(false)), 1e-5);
}

TEST(SyncBatchNorm, EqualsBatchNormOnTheWholeBatchForUnevenAndEmptyShards) {
  torch::manual_seed(1);
  for (const std::vector<std::int64_t>& shape : {std::vector<std::int64_t>{9, 5},
                                                 {9, 3, 7},
                                                 {9, 3, 4, 4},
                                                 {9, 16, 10, 12},
                                                 {9, 8, 5, 4},
                                                 {9, 2, 3, 3, 3}}) {
    for (const AfterNorm after :
         {AfterNorm::kNothing, AfterNorm::kRelu, AfterNorm::kReluAndMaxPool2}) {
      if (after == AfterNorm::kReluAndMaxPool2 && shape.size() != 4) continue;
      SCOPED_TRACE(c10::str(at::IntArrayRef(shape), " then ", static_cast<int>(after)));
      // Rounded, so that pooling windows have ties.
      at::Tensor batch = (at::randn(shape) * 2 + 3).round();
      if (shape.size() == 4) batch = batch.contiguous(at::MemoryFormat::ChannelsLast);
      SyncBatchNorm layer(shape[1], job_group());
      expect_whole_batch_norm(*layer, batch, after,
                              [&](const at::Tensor& x) { return layer->forward_with(x, after); });
    }
  }
}

TEST(SyncBatchNorm, ConvertsLibTorchsOwnLayerAndLeavesOthersAlone) {
  torch::manual_seed(2);
  torch::nn::Module model;
  auto converted = model.register_module("norm", torch::nn::BatchNorm2d(3));
  EXPECT_EQ(convert_sync_batchnorm(model, job_group()), 1);
  const at::Tensor batch = at::randn({9, 3, 4, 4}) + 1;
  expect_whole_batch_norm(*converted, batch, AfterNorm::kNothing,
                          [&](const at::Tensor& x) { return converted->forward(x); });

  torch::nn::BatchNorm1d local(1);
  local(at::full({2, 1}, job_group().rank() + 1.0));
  EXPECT_NEAR(local->running_mean.item<double>(), 0.1 * (job_group().rank() + 1), 1e-6);
}

TEST(SyncBatchNorm, AGroupSizeLimitsWhoSharesStatistics) {
  const int rank = job_group().rank();
  SyncBatchNorm layer(torch::nn::BatchNormOptions(1).momentum(std::nullopt),
                      sync_batchnorm_group(job_group(), 2));
  layer(at::full({2, 1}, rank * 1.0));
  const int first = rank / 2 * 2;
  EXPECT_DOUBLE_EQ(layer->running_mean.item<double>(),
                   first + 1 < job_group().size() ? first + 0.5 : first);
}

TEST(SyncBatchNorm, WithoutAnySampleItsStatisticsStay) {
  SyncBatchNorm layer(2, job_group());
  layer(at::empty({0, 2})).sum().backward();
  EXPECT_TRUE(layer->running_var.equal(at::ones({2})));
  EXPECT_TRUE(layer->weight.grad().equal(at::zeros({2})));
}

}  // namespace
}  // namespace dtrain
