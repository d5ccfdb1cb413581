#include "launcher/supervisor/watchdog.h"

#include "tests/support.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;
using Finding = Watchdog::Finding;

Finding look(Watchdog& watchdog, RankProgress second) {
  second.is_training = true;
  return watchdog.look({{.progress = RankProgress{.idle_seconds = 1e6}}, {.progress = second}},
                       {0, 1});
}

TEST(Watchdog, LearnsFromPausesThatEndedButNotFromHangs) {
  Watchdog watchdog({.timeout = 60s, .learns = true});
  EXPECT_EQ(look(watchdog, {.idle_seconds = 29}), Finding::kMoving);
  EXPECT_EQ(look(watchdog, {.idle_seconds = 60}), Finding::kHung);
  watchdog.begin_attempt();
  EXPECT_EQ(look(watchdog, {.idle_seconds = 40}), Finding::kStalled);
  EXPECT_EQ(watchdog.limit(), 60s);
  look(watchdog, {.idle_seconds = 0});
  watchdog.begin_attempt();
  EXPECT_EQ(look(watchdog, {.idle_seconds = 99}), Finding::kMoving);
  EXPECT_EQ(look(watchdog, {.idle_seconds = 199}), Finding::kStalled);
  EXPECT_EQ(look(watchdog, {.idle_seconds = 200}), Finding::kHung);
}

TEST(Watchdog, LearnsNothingFromADebugger) {
  Watchdog watchdog({.timeout = 60s, .learns = true});
  EXPECT_EQ(look(watchdog, {.idle_seconds = 5000, .is_attended = true}), Finding::kMoving);
  look(watchdog, {.idle_seconds = 0});
  EXPECT_EQ(look(watchdog, {.idle_seconds = 60}), Finding::kHung);
}

TEST(Watchdog, ARankThatComputesGetsLongerButNotOneThatSpinsInACollective) {
  Watchdog watchdog({.timeout = 60s, .learns = true});
  EXPECT_EQ(look(watchdog, {.idle_seconds = 59, .is_busy = true}), Finding::kMoving);
  RankProgress busy{.idle_seconds = 599, .is_busy = true};
  EXPECT_EQ(look(watchdog, busy), Finding::kStalled);
  EXPECT_EQ(watchdog.depth_of_next_look(), Depth::kCollectives);
  busy.collectives = CollectiveLog{{{.calls = {{.number = 1}}}}};
  EXPECT_EQ(look(watchdog, busy), Finding::kHung);
  EXPECT_EQ(look(watchdog, {.idle_seconds = 600, .is_busy = true}), Finding::kHung);
}

TEST(Watchdog, ANumberIsTakenAtItsWord) {
  Watchdog watchdog({.timeout = 60s});
  EXPECT_EQ(look(watchdog, {.idle_seconds = 59}), Finding::kMoving);
  look(watchdog, {.idle_seconds = 0});
  EXPECT_EQ(look(watchdog, {.idle_seconds = 60, .is_busy = true}), Finding::kHung);
}

}  // namespace
}  // namespace dtrain::launch
