#include "launcher/observe/report.h"
#include "launcher/observe/status.h"
#include "tests/support.h"

namespace dtrain::launch {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

struct Second {
  std::int64_t phases;  ///< Where it is at the end; it began at 10.
  double on_its_own;
};

std::vector<std::int64_t> stragglers_of(const std::vector<Second>& ranks,
                                        std::int64_t first_phases = 10) {
  RunHistory history{.state = "running", .attempts = {{}}};
  Survey before{0};
  Survey now{0};
  for (const auto& [phases, on_its_own] : ranks) {
    const int rank = static_cast<int>(now.ranks.size());
    history.ranks[rank] = {};
    before.ranks.push_back({.rank = rank, .phases_entered = std::min(phases, first_phases)});
    now.ranks.push_back(
        {.rank = rank, .phases_entered = phases, .taken_at = 1, .seconds_on_its_own = on_its_own});
  }
  std::vector<std::int64_t> found;
  for (const RankStatus& rank : assess(history, before, now).ranks) {
    if (rank.is_straggler) found.push_back(rank.rank);
  }
  return found;
}

TEST(Status, AStragglerComputesFarLongerOrIsWaitedFor) {
  EXPECT_THAT(stragglers_of({{50, 0.30}, {49, 0.35}, {50, 0.28}}), IsEmpty());
  EXPECT_THAT(stragglers_of({{50, 0.01}, {50, 0.03}}), IsEmpty());
  EXPECT_THAT(stragglers_of({{50, 0.2}, {50, 0.7}}), ElementsAre(1));
  EXPECT_THAT(stragglers_of({{10, 0}, {10, 0}, {8, 0}}), ElementsAre(2));
  EXPECT_THAT(stragglers_of({{10, 0}, {10, 0}}), IsEmpty());
}

TEST(Curve, StaysBoundedAndOnItsLineAndEndsExactly) {
  test::Dice dice(4);
  for (int round = 0; round < 30; ++round) {
    Curve curve;
    const std::size_t count = 1 + dice.below(round % 2 == 0 ? 20'000 : 600);
    for (std::size_t step = 0; step < count; ++step)
      curve.add({static_cast<double>(step), 3.0 * static_cast<double>(step)});
    const std::vector<Curve::Point> points = curve.points();
    EXPECT_LE(points.size(), Curve::kMostPoints);
    EXPECT_GE(points.size(), std::min(count, Curve::kMostPoints / 2));
    EXPECT_TRUE(std::ranges::is_sorted(points, {}, &Curve::Point::x));
    for (const auto& [x, y] : points) ASSERT_NEAR(y, 3 * x, 1e-6);
    EXPECT_EQ(points.back().x, static_cast<double>(count - 1));
  }
}

TEST(Report, AnyNumbersGiveAFinitePictureOfBoundedSize) {
  test::Dice dice(8);
  const std::vector<double> values{0, 1, 1 + 1e-15, -3, 1e-300, 1e308, -1e308};
  for (int round = 0; round < 200; ++round) {
    RunHistory run;
    Curve& curve = run.curves["train/loss"][0];
    for (std::size_t step = 0, count = round == 0 ? 100'000 : 1 + dice.below(3); step < count;
         ++step)
      curve.add({static_cast<double>(step), values[dice.below(round == 0 ? 4 : values.size())]});
    const std::string html = render_report({run});
    EXPECT_LT(html.size(), 12'000U);
    EXPECT_THAT(html, testing::Not(testing::ContainsRegex("[\", -](nan|inf)")));
  }
}

}  // namespace
}  // namespace dtrain::launch
