#include "dtrain/models/models.h"
#include "dtrain/optim/schedule.h"
#include "dtrain/train/progress.h"
#include "tests/support.h"

namespace dtrain {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

std::vector<double> factors(ScheduleName name) {
  const Schedule schedule{.name = name, .warmup_steps = 2, .total_steps = 6};
  std::vector<double> result(6);
  for (std::size_t step = 0; step < result.size(); ++step)
    result[step] = schedule.factor(static_cast<std::int64_t>(step));
  return result;
}

TEST(Schedule, WarmsUpAndThenFalls) {
  EXPECT_THAT(factors(ScheduleName::kConstant),
              Pointwise(DoubleNear(1e-9), {0.5, 1., 1., 1., 1., 1.}));
  EXPECT_THAT(factors(ScheduleName::kLinear),
              Pointwise(DoubleNear(1e-9), {0.5, 1., 1., 0.75, 0.5, 0.25}));
  EXPECT_THAT(factors(ScheduleName::kCosine),
              Pointwise(DoubleNear(1e-3), {0.5, 1., 1., 0.854, 0.5, 0.146}));
}

TEST(Models, AnEmptyBatchGivesEveryParameterAGradientOfZero) {
  for (const ModelName name :
       {ModelName::kMlp, ModelName::kConvnet, ModelName::kResnet18, ModelName::kVit}) {
    const auto model = make_model({.name = name, .dropout = 0.5}, {3, 8, 8}, 5);
    model->forward(at::empty({0, 3, 8, 8})).sum().backward();
    for (const auto& parameter : model->named_parameters()) {
      EXPECT_EQ(parameter->grad().abs().sum().item<float>(), 0) << parameter.key();
    }
  }
}

TEST(Models, ImagesTooSmallToPoolAreRefused) {
  EXPECT_THAT(test::refusal([] { make_model({.name = ModelName::kConvnet}, {1, 3, 28}, 10); }),
              testing::HasSubstr("do not fit a convnet of 2 blocks"));
}

TEST(ProgressBar, NeverWraps) {
  const detail::Progress progress{
      .epoch = 12, .epochs = 100, .step = 5, .steps = 10, .samples_per_second = 1e9};
  for (int columns = 2; columns < 200; ++columns)
    EXPECT_LT(std::ssize(detail::progress_bar(progress, columns)), columns);
}

}  // namespace
}  // namespace dtrain
