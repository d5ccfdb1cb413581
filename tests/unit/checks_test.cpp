#include "launcher/supervisor/checks.h"

#include <numeric>
#include <random>

#include "launcher/observe/chart.h"
#include "launcher/supervisor/recurrence.h"
#include "tests/support.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

RankFingerprints weights_of(int rank, std::int64_t number, std::int64_t value) {
  return {.rank = rank,
          .kind = "replicas_differ",
          .number = number,
          .collectives = number,
          .step = number,
          .values = {7, value},
          .names = {"a", "b"}};
}

TEST(Checks, TheOddRankIsNamedInWhateverOrderTheRanksReport) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    const int size = 3 + static_cast<int>(random() % 6);
    const int odd = static_cast<int>(random() % static_cast<unsigned>(size));
    Checks checks;
    checks.begin_attempt(size);
    std::vector<int> ranks(static_cast<std::size_t>(size));
    std::iota(ranks.begin(), ranks.end(), 0);
    std::ranges::shuffle(ranks, random);
    for (const int rank : ranks) {
      // Each has a stride of its own, and all meet at 8 and 16.
      const int stride = 1 << (random() % 4);
      for (int number = stride; number <= 16; number += stride)
        checks.on_report(weights_of(rank, number, rank == odd && number > 8 ? 0 : number));
    }
    const std::vector<CheckFinding> found = checks.take_due(Time());
    ASSERT_EQ(found.size(), 1U);
    EXPECT_THAT(found[0].ranks, ElementsAre(odd));
    EXPECT_GT(found[0].step, 8);
    EXPECT_TRUE(found[0].message.starts_with("b on rank"));
  }
}

TEST(Checks, RanksAtDifferentCollectivesAreNotCompared) {
  Checks checks;
  checks.begin_attempt(2);
  RankFingerprints ahead = weights_of(1, 4, 2);
  ++ahead.collectives;
  checks.on_report(weights_of(0, 4, 1));
  checks.on_report(ahead);
  EXPECT_THAT(checks.take_due(kNever), IsEmpty());
}

TEST(Checks, AFindingWaitsBrieflyForOtherRanksAndIsSaidOnceInAJob) {
  Checks checks;
  checks.begin_attempt(3);
  checks.on_report({0, 2, "no_gradient", 8, "text"}, Time());
  checks.on_report({0, 1, "alone", 8, "text"}, Time());
  EXPECT_THAT(checks.take_due(Time()), IsEmpty());
  checks.on_report({0, 0, "no_gradient", 8, "text"}, Time());
  const std::vector<CheckFinding> found = checks.take_due(checks.deadline());
  ASSERT_EQ(found.size(), 1U);
  EXPECT_THAT(found[0].ranks, ElementsAre(0, 2));
  checks.on_report({0, 1, "no_gradient", 8, "text"}, Time() + 5s);
  EXPECT_THAT(checks.take_due(kNever), IsEmpty());
}

TEST(Recurrence, StateThatIsNotFiniteIsReplayedOnce) {
  const Failure found{
      .kind = FailureKind::kNotFinite, .permanent = true, .step = 38, .is_guess = true};
  Recurrence recurrence;
  EXPECT_FALSE(recurrence.judge(found).permanent);
  EXPECT_EQ(recurrence.begin_attempt(), 38);
  EXPECT_TRUE(recurrence.judge(found).permanent);
  EXPECT_EQ(recurrence.begin_attempt(), 0);
}

TEST(Recurrence, OnlyAnExceptionThatARestartMustRepeatEndsTheJob) {
  for (const bool is_repeatable : {false, true}) {
    const Failure failure{
        .kind = FailureKind::kException, .step = 5, .samples = {3}, .is_repeatable = is_repeatable};
    Recurrence recurrence;
    EXPECT_THAT(recurrence.judge(failure).context, IsEmpty());
    const Failure again = recurrence.judge(failure);
    EXPECT_THAT(again.context, ElementsAre(HasSubstr("same step 2 times")));
    EXPECT_EQ(again.permanent, is_repeatable);
  }
}

TEST(Chart, OneSpikeDoesNotFlattenTheRest) {
  Series loss;
  for (int step = 1; step <= 100; ++step) loss.points.push_back({1.0 * step, 3 - (0.02 * step)});
  const std::string top = R"(text-anchor="end">3</text>)";
  EXPECT_THAT(line_chart("loss", Over::kSteps, {loss}), testing::Not(HasSubstr("cut off")));
  loss.points[50].y = 1e6;
  EXPECT_THAT(line_chart("loss", Over::kSteps, {loss}),
              testing::AllOf(HasSubstr(top), HasSubstr("cut off: reaches 1e+06")));
}

}  // namespace
}  // namespace dtrain::launch
