#include "dtrain/optim/optimizer.h"

#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include "dtrain/auto.h"
#include "dtrain/optim/mixed_precision.h"
#include "dtrain/optim/state.h"
#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

using test::job_group;
using OptimizerPtr = std::shared_ptr<torch::optim::Optimizer>;

struct Trainee {
  template <class Make>
  explicit Trainee(const Make& make_for, const DdpOptions& options = {}) {
    torch::manual_seed(3);
    model = auto_model(torch::nn::Linear(301, 37), {.ddp = options}, job_group());
    optimizer = make_for(model->parameters());
  }

  void backward(int step) {
    torch::manual_seed((std::uint64_t{10} * step) + job_group().rank());
    optimizer->zero_grad();
    model->forward(at::randn({4, 301})).square().mean().backward();
  }

  at::Tensor train() {
    for (int step = 0; step < 4; ++step) {
      backward(step);
      model->clip_grad_norm(clip);
      optimizer->step();
    }
    return model->module().weight;
  }

  TensorMap names() const {
    return {{"weight", model->module().weight}, {"bias", model->module().bias}};
  }

  std::shared_ptr<DistributedDataParallel<torch::nn::LinearImpl>> model;
  OptimizerPtr optimizer;
  double clip = 1e9;
};

auto ours(OptimizerName name, bool zero) {
  const OptimizerConfig config{
      .name = name, .lr = 0.01, .momentum = 0.9, .weight_decay = 0.1, .zero = zero};
  return [config](const std::vector<at::Tensor>& parameters) {
    return make_optimizer(config, parameters, job_group());
  };
}

TEST(Zero, GivesTheSameBitsAndStateInAFractionOfTheMemory) {
  for (const OptimizerName name :
       {OptimizerName::kSgd, OptimizerName::kAdam, OptimizerName::kAdamW}) {
    Trainee plain(ours(name, false));
    Trainee zero(ours(name, true));
    EXPECT_TRUE(zero.train().equal(plain.train()));
    EXPECT_NEAR(static_cast<double>(optimizer_state_bytes(*zero.optimizer)) /
                    static_cast<double>(optimizer_state_bytes(*plain.optimizer)),
                1.0 / job_group().size(), 0.02);

    const TensorMap whole = optimizer_state(*plain.optimizer, plain.names());
    for (const auto& [key, part] : detail::held_optimizer_state(*zero.optimizer, zero.names())) {
      const at::Tensor same = flat_view(whole.at(key)).narrow(0, part.first, part.values.numel());
      EXPECT_TRUE(flat_view(part.values).equal(same)) << key;
    }
    load_optimizer_state(*zero.optimizer, zero.names(), whole);
    EXPECT_TRUE(zero.train().equal(plain.train()));
  }
}

TEST(Zero, WrapsLibTorchsOwnOptimizerAndFollowsItsLearningRate) {
  const auto theirs = [](bool zero) {
    return [zero](const std::vector<at::Tensor>& parameters) {
      OptimizerPtr optimizer =
          auto_optim(std::make_shared<torch::optim::Adam>(parameters, 1.0), {zero}, job_group());
      set_learning_rate(*optimizer, 0.01);
      return optimizer;
    };
  };
  Trainee plain(theirs(false));
  Trainee zero(theirs(true));
  EXPECT_TRUE(zero.train().equal(plain.train()));
  EXPECT_THAT(test::refusal([&] { const ZeroOptimizer late(plain.optimizer, job_group()); }),
              testing::HasSubstr("without state"));
}

TEST(ShardedGradients, ReachOnlyTheirOwnerAndClipAsAWhole) {
  Trainee plain(ours(OptimizerName::kSgd, false));
  Trainee sharded(ours(OptimizerName::kSgd, true), {.bucket_cap_mb = 0});
  EXPECT_THAT(test::refusal([&] { plain.model->shard_gradients(*plain.optimizer); }),
              testing::HasSubstr("need a ZeroOptimizer"));
  sharded.model->shard_gradients(*sharded.optimizer);
  plain.clip = sharded.clip = 0.1;
  EXPECT_LT(test::distance(sharded.train(), plain.train()), 1e-7);
  EXPECT_NEAR(sharded.model->module().weight.grad().ne(0).to(at::kDouble).mean().item<double>(),
              1.0 / job_group().size(), 0.02);
  EXPECT_NEAR(plain.model->clip_grad_norm(1).item<double>(), 0.1, 1e-5);
}

TEST(OptimizerState, AnUnknownOptimizerIsRefused) {
  torch::optim::RMSprop unknown({at::zeros({1})});
  EXPECT_THAT(test::refusal([&] { optimizer_state(unknown, {}); }),
              testing::HasSubstr("SGD, Adam and AdamW"));
}

TEST(LossScaler, AllRanksSkipWhenOneOverflowsAndTheScaleRecovers) {
  const at::Tensor weight = at::zeros({2}).requires_grad_();
  torch::optim::SGD optimizer({weight}, 1);
  LossScaler scaler(job_group(), {.initial_scale = 8, .growth_interval = 2});
  const auto step = [&](double slope) {
    optimizer.zero_grad();
    scaler.scale(weight.sum() * slope).backward();
    return scaler.unscale(optimizer);
  };
  EXPECT_FALSE(step(job_group().rank() == job_group().size() - 1 ? 1e38 : 1));
  EXPECT_EQ(scaler.current_scale(), 4);
  EXPECT_TRUE(step(3));
  EXPECT_TRUE(weight.grad().equal(at::full({2}, 3.0)));
  EXPECT_TRUE(step(3));
  EXPECT_EQ(scaler.current_scale(), 8);
}

TEST(Autocast, HoldsOnlyWhileItLives) {
  torch::nn::Linear layer(2, 2);
  for (const auto& [precision, type] :
       {std::pair(Precision::kBf16, at::kBFloat16), std::pair(Precision::kFp16, at::kHalf)}) {
    const Autocast autocast(at::kCPU, precision);
    EXPECT_EQ(layer(at::ones({1, 2})).scalar_type(), type);
  }
  EXPECT_EQ(layer(at::ones({1, 2})).scalar_type(), at::kFloat);
}

}  // namespace
}  // namespace dtrain
