#include "dtrain/distributed/ddp.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

namespace nn = torch::nn;
using test::is_same_on_all_ranks;
using test::job_group;

struct TwoLayers : nn::Module {
  nn::Linear first = register_module("first", nn::Linear(4, 4));
  nn::Linear second = register_module("second", nn::Linear(4, 4));

  at::Tensor forward(const at::Tensor& x, bool use_second = true) {
    return use_second ? second(first(x)) : first(x);
  }
};

at::Tensor own_input() { return at::full({2, 4}, job_group().rank() + 1.0); }

TEST(Ddp, StartsFromTheWeightsOfRank0) {
  torch::manual_seed(0);
  const nn::Linear of_rank_0(4, 4);
  torch::manual_seed(static_cast<std::uint64_t>(job_group().rank()));
  const DistributedDataParallel model(nn::Linear(4, 4), job_group());
  EXPECT_TRUE(model.module().weight.equal(of_rank_0->weight));
}

TEST(Ddp, LeavesTheMeanGradient) {
  DistributedDataParallel model(nn::Linear(4, 1), job_group());
  model.forward(own_input()).sum().backward();
  // Rank r alone would have 2 * (r + 1).
  EXPECT_TRUE(model.module().weight.grad().allclose(at::full({1, 4}, job_group().size() + 1.0)));
}

TEST(Ddp, ReducesTheLastLayerWhileTheFirstIsStillComputed) {
  DistributedDataParallel model(std::make_shared<TwoLayers>(), job_group(), {.bucket_cap_mb = 0});
  const auto collectives = [] {
    return job_group().process_group()->getDefaultBackend()->getSequenceNumberForGroup();
  };
  std::uint64_t at_first_layer = 0;
  model.module().first->weight.register_hook(
      [&](const at::Tensor&) { at_first_layer = collectives(); });
  const at::Tensor loss = model.forward(own_input()).sum();
  const std::uint64_t before_backward = collectives();
  loss.backward();
  EXPECT_GT(at_first_layer, before_backward);
  EXPECT_GT(collectives(), at_first_layer);
}

TEST(Ddp, CopesWithALayerThatOnlyOneRankUses) {
  DistributedDataParallel model(std::make_shared<TwoLayers>(), job_group(),
                                {.find_unused_parameters = true});
  for (int step = 0; step < 2; ++step)
    model.forward(own_input(), job_group().rank() == 0).sum().backward();
  EXPECT_TRUE(is_same_on_all_ranks(model.module().second->weight.grad()));
  EXPECT_GT(model.module().second->weight.grad().abs().sum().item<float>(), 0);
}

TEST(Ddp, NamesATensorThatDiffersBetweenRanksOnEveryRank) {
  const bool is_odd = job_group().rank() == 1;
  const std::string message = test::refusal(
      [&] { const DistributedDataParallel model(nn::Linear(4, is_odd ? 5 : 3), job_group()); });
  EXPECT_THAT(message, testing::ContainsRegex(
                           job_group().size() == 1
                               ? "accepted"
                               : R"(rank 0 has weight \[3, 4\].* rank 1 has weight \[5, 4\])"));
}

TEST(Ddp, EvaluatesWithTheBuffersOfRank0UnlessThatIsDisabled) {
  for (const BufferSync mode :
       {BufferSync::kBeforeEval, BufferSync::kForwardPass, BufferSync::kDisabled}) {
    DistributedDataParallel model(nn::BatchNorm1d(4), job_group(), {.broadcast_buffers = mode});
    model.forward(own_input()).sum().backward();
    model.eval();
    EXPECT_EQ(is_same_on_all_ranks(model.module().running_mean),
              mode != BufferSync::kDisabled || job_group().size() == 1);
  }
}

TEST(Ddp, BroadcastsBuffersBeforeAForwardPassOnlyInThatMode) {
  for (const BufferSync mode : {BufferSync::kBeforeEval, BufferSync::kForwardPass}) {
    DistributedDataParallel model(nn::BatchNorm1d(4), job_group(), {.broadcast_buffers = mode});
    model.module().running_mean.fill_(job_group().rank());
    model.forward(at::zeros({2, 4})).sum().backward();
    EXPECT_EQ(is_same_on_all_ranks(model.module().running_mean),
              mode == BufferSync::kForwardPass || job_group().size() == 1);
  }
}

TEST(Ddp, NamesAnUnusedParameterBeforeAnyStepIsTaken) {
  DistributedDataParallel model(std::make_shared<TwoLayers>(), job_group());
  EXPECT_THAT(test::refusal([&] { model.forward(own_input(), false).sum().backward(); }),
              testing::HasSubstr("no gradient reached second.weight, second.bias on rank"));
}

TEST(Ddp, RefusesToWrapTwiceButOnlyWhileTheFirstLives) {
  const nn::Linear layer(4, 4);
  const auto wrap = [&] {
    return std::make_unique<DistributedDataParallel<nn::LinearImpl>>(layer, job_group());
  };
  auto first = wrap();
  EXPECT_THAT(test::refusal(wrap), testing::HasSubstr("'weight' is already wrapped"));
  first.reset();
  EXPECT_EQ(test::refusal(wrap), "(accepted)");
}

TEST(Ddp, NoSyncKeepsGradientsLocalUntilTheNextSyncedPass) {
  DistributedDataParallel model(nn::Linear(4, 1), job_group());
  {
    const auto local_only = model.no_sync();
    model.forward(own_input()).sum().backward();
  }
  EXPECT_TRUE(model.module().weight.grad().equal(own_input().sum(0, true)));
  model.forward(own_input()).sum().backward();
  EXPECT_TRUE(
      model.module().weight.grad().allclose(at::full({1, 4}, 2 * (job_group().size() + 1.0))));
}

TEST(Ddp, CompressedGradientsAreRoundedToTheirType) {
  for (const auto& [compression, type] :
       {std::pair(GradCompression::kFp16, at::kHalf), {GradCompression::kBf16, at::kBFloat16}}) {
    DistributedDataParallel model(nn::Linear(4, 1), job_group(), {.grad_compress = compression});
    model.forward(own_input() / 7).sum().backward();
    const at::Tensor found = model.module().weight.grad();
    EXPECT_TRUE(found.equal(found.to(type).to(at::kFloat)));
    EXPECT_NEAR(found[0][0].item<double>(), (job_group().size() + 1) / 7.0, 1e-2);
  }
}

TEST(Ddp, ALossWithParametersIsWrappedBesideTheModel) {
  DistributedDataParallel model(nn::Linear(4, 4), job_group());
  DistributedDataParallel loss(nn::Linear(4, 1), job_group());
  loss.forward(model.forward(own_input())).square().sum().backward();
  EXPECT_TRUE(is_same_on_all_ranks(model.module().weight.grad()));
  EXPECT_TRUE(is_same_on_all_ranks(loss.module().weight.grad()));
}

TEST(Ddp, AveragesSparseGradients) {
  DistributedDataParallel model(nn::Embedding(nn::EmbeddingOptions(8, 1).sparse(true)),
                                job_group());
  model.forward(at::full({1}, job_group().rank(), at::kLong)).sum().backward();
  EXPECT_FLOAT_EQ(model.module().weight.grad().to_dense()[0].item<float>(),
                  1.0F / job_group().size());
}

}  // namespace
}  // namespace dtrain
