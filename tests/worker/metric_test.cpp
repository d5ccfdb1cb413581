#include <cmath>
#include <numbers>

#include "dtrain/metrics/evaluate.h"
#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

using test::job_group;

TEST(Evaluate, CountsEachSampleOnce) {
  // Each input is its own class scores, and all but the first two are right.
  const at::Tensor targets = at::arange(10, at::kLong);
  targets.slice(0, 0, 2).fill_(9);
  for (const std::int64_t samples : {10, 1}) {
    const TensorDataset data(at::eye(10).slice(0, 0, samples), targets.slice(0, 0, samples));
    const Evaluation result = evaluate([](const at::Tensor& scores) { return scores; }, data,
                                       job_group(), {.batch_size = 4});
    EXPECT_EQ(result.samples, samples);
    EXPECT_DOUBLE_EQ(result.accuracy, samples == 10 ? 0.8 : 0.0);
    EXPECT_NEAR(result.loss, std::log(9 + std::numbers::e) - result.accuracy, 1e-12);
  }
}

TEST(Metric, AUsersOwnIsExactThoughARankSawNothing) {
  Metric absolute_error = mean_of([](const at::Tensor& outputs, const at::Tensor& targets) {
    return (outputs - targets).abs();
  });
  const at::Tensor own = test::own_rows(at::arange(9.0));
  if (own.numel() > 0) absolute_error.update(own, at::zeros_like(own));
  EXPECT_DOUBLE_EQ(absolute_error.compute(job_group()), 4);
  EXPECT_DOUBLE_EQ(absolute_error.compute(job_group()), 4) << "computing must change nothing";
}

TEST(Metric, MacroAveragesLeaveOutClassesThatNeverOccur) {
  // Class 0 has 1 of 2 predictions right and its one sample found; class 1 is never predicted.
  const at::Tensor scores = at::eye(5).index_select(0, at::tensor({0, 0}, at::kLong));
  std::vector metrics{precision(5), recall(5), f1(5)};
  for (Metric& metric : metrics) {
    if (job_group().rank() == 0) metric.update(scores, at::tensor({0, 1}, at::kLong));
  }
  EXPECT_DOUBLE_EQ(metrics[0].compute(job_group()), 0.25);
  EXPECT_DOUBLE_EQ(metrics[1].compute(job_group()), 0.5);
  EXPECT_DOUBLE_EQ(metrics[2].compute(job_group()), 1.0 / 3);
}

TEST(RunningAverage, WeighsRanksByTheirSamplesWheneverItIsComputed) {
  RunningAverage average(0.5);
  const at::Tensor own = test::own_rows(at::arange(9.0));
  const auto step = [&](double factor) {
    average.update(own.sum().item<double>() * factor, own.numel());
  };
  EXPECT_TRUE(std::isnan(average.compute(job_group())));
  step(1);
  EXPECT_DOUBLE_EQ(average.compute(job_group()), 4);
  step(2);
  step(3);
  EXPECT_DOUBLE_EQ(average.compute(job_group()), 9);
}

TEST(Knn, TheNearestSamplesOfAllRanksVote) {
  const at::Tensor angles = at::arange(12) * 0.5;
  const auto on_circle = [](const at::Tensor& at) { return at::stack({at.cos(), at.sin()}, 1); };
  const at::Tensor labels = at::arange(12, at::kLong) % 3;
  const Predict vote = knn_classifier(
      [](const at::Tensor& x) { return x; }, TensorDataset(on_circle(angles), labels),
      {.classes = 3, .neighbours = 3}, job_group(), {.batch_size = 5});
  EXPECT_TRUE(vote(on_circle(angles + 0.1) * 7).argmax(1).equal(labels));
}

}  // namespace
}  // namespace dtrain
