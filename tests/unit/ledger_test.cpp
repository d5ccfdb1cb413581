#include "launcher/supervisor/ledger.h"

#include "tests/support.h"

namespace dtrain::launch {
namespace {

Time at_second(double seconds) { return Time(from_seconds(seconds)); }

TEST(Ledger, AFailureCostsThePauseAndTheStepsThatAreRepeated) {
  Ledger ledger(at_second(0));
  // A resumed run steps from second 1 to 11, and is killed with 2 seconds of that unsaved.
  ledger.begin_attempt(4, at_second(0));
  ledger.note_work({.restored = 100, .added = 10, .since_first_step = 10.5, .since_last_step = 0.5},
                   at_second(11.5));
  ledger.note_failure({.kind = FailureKind::kSignal, .rank = 1});
  // The next attempt dies before its first step.
  ledger.begin_attempt(5, at_second(12));
  ledger.note_failure({.rank = 0});
  ledger.begin_attempt(6, at_second(15));
  ledger.note_work({.restored = 108, .added = 4, .since_first_step = 4}, at_second(20));

  const Accounts accounts = ledger.close(at_second(20));
  EXPECT_EQ(accounts.wall_seconds, 20);
  EXPECT_EQ(accounts.useful_seconds, 12);
  ASSERT_EQ(accounts.losses.size(), 2U);
  EXPECT_EQ(accounts.losses[0].attempt, 4);
  EXPECT_EQ(accounts.losses[0].seconds, 1 + 2);
  EXPECT_EQ(accounts.losses[1].seconds, 4);
}

TEST(Ledger, AnUnchangedScriptsRepeatedStepsAreKnownFromItsOptimizer) {
  // It makes steps 1 to 11, a second each, and after a pause of 2 seconds goes on at `first`.
  const auto resumed_at = [](std::int64_t first) {
    Ledger ledger(at_second(0));
    ledger.begin_attempt(0, at_second(0));
    ledger.note_work({.added = 10, .since_first_step = 10, .steps = {{first == 0 ? 0 : 1, 11}}},
                     at_second(10));
    ledger.note_failure({});
    ledger.begin_attempt(1, at_second(10));
    ledger.note_work({.added = 20, .since_first_step = 20, .steps = {{first, 21}}}, at_second(32));
    const Accounts accounts = ledger.close(at_second(32));
    EXPECT_FALSE(accounts.saving_seconds);
    return std::pair(accounts.useful_seconds.value_or(0),
                     accounts.losses.at(0).seconds.value_or(0));
  };
  EXPECT_EQ(resumed_at(12), std::pair(30.0, 2.0));
  EXPECT_EQ(resumed_at(9), std::pair(27.0, 5.0));
  EXPECT_EQ(resumed_at(1), std::pair(20.0, 12.0));
  EXPECT_EQ(resumed_at(0), std::pair(30.0, 2.0));
}

TEST(Ledger, ClaimsNothingAboutAProgramThatReportsNoSteps) {
  Ledger ledger(at_second(0));
  ledger.begin_attempt(0, at_second(0));
  ledger.note_failure({});
  const Accounts accounts = ledger.close(at_second(3));
  EXPECT_FALSE(accounts.useful_seconds);
  EXPECT_FALSE(accounts.losses.at(0).seconds);
}

}  // namespace
}  // namespace dtrain::launch
