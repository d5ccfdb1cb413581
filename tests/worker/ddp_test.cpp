#include "dtrain/distributed/ddp.h"

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include "dtrain/metrics/evaluate.h"
#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

namespace nn = torch::nn;
using test::job_group;

struct TwoLayers : nn::Module {
  nn::Linear first = register_module("first", nn::Linear(4, 4));
  nn::Linear second = register_module("second", nn::Linear(4, 4));

  at::Tensor forward(const at::Tensor& x, bool use_second = true) {
    return use_second ? second(first(x)) : first(x);
  }
};

bool is_same_on_all_ranks(const at::Tensor& tensor) {
  const at::Tensor lowest = tensor.detach().clone();
  const at::Tensor highest = tensor.detach().clone();
  job_group().all_reduce(lowest, Reduction::kMin);
  job_group().all_reduce(highest, Reduction::kMax);
  return lowest.equal(highest);
}

at::Tensor own_input() { return at::full({2, 4}, job_group().rank() + 1.0); }

TEST(Group, ReducesAStridedViewInPlace) {
  const at::Tensor matrix = at::ones({3, 2});
  job_group().all_reduce(matrix.select(1, 0));
  EXPECT_EQ(matrix.sum().item<int>(), (3 * job_group().size()) + 3);
}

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
  const auto collectives = [] { return job_group().process_group()->getSequenceNumberForGroup(); };
  std::uint64_t at_first_layer = 0;
  model.module().first->weight.register_hook(
      [&](const at::Tensor&) { at_first_layer = collectives(); });
  model.forward(own_input()).sum().backward();  // learns the order of the gradients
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

TEST(Evaluate, CountsEachSampleOnce) {
  // Each input is its own class scores, and all but the first two are right.
  const at::Tensor targets = at::arange(10, at::kLong);
  targets.slice(0, 0, 2).fill_(9);
  for (const std::int64_t samples : {10, 1}) {
    const TensorDataset data(at::eye(10).slice(0, 0, samples), targets.slice(0, 0, samples));
    const Evaluation result =
        evaluate([](const at::Tensor& scores) { return scores; }, data, job_group(), 4);
    EXPECT_EQ(result.samples, samples);
    EXPECT_DOUBLE_EQ(result.accuracy, samples == 10 ? 0.8 : 0.0);
    EXPECT_NEAR(result.loss, std::log(9 + std::numbers::e) - result.accuracy, 1e-12);
  }
}

}  // namespace
}  // namespace dtrain
