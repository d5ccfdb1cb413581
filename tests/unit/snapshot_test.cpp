#include <cmath>
#include <set>

#include "runtime/snapshot/finite.h"
#include "runtime/snapshot/pacing.h"
#include "runtime/snapshot/slot_table.h"
#include "tests/support.h"

namespace dtrain::runtime {
namespace {

using namespace std::chrono_literals;

/// Two ranks that fill slots, die and come back, under a supervisor that commits and saves.
class SlotModel {
 public:
  explicit SlotModel(unsigned seed) : dice_(seed) { restart(); }

  void step() {
    const std::size_t event = dice_.below(10);
    if (event < 5) fill();
    if (event == 5 && reading_ == 0 && table_.committed() > 0)
      table_.begin_reading(reading_ = table_.committed());
    if (event == 6 && reading_ > 0) table_.end_reading(std::exchange(reading_, 0));
    if (event == 7 && dice_.one_in(3)) restart();
    if (event > 7 && table_.has_pending()) table_.commit(last_);
    lend();
  }

  int filled() const { return static_cast<int>(last_); }

 private:
  void restart() {
    for (const auto& entry : lent_) table_.remove_client(entry.first);
    table_.drop(/*also_committed=*/false);
    lent_.clear();
    for (const int rank : {0, 1}) {
      table_.add_client(++last_client_, rank);
      lent_[last_client_] = {};
    }
    lend();
  }

  void fill() {
    if (std::ranges::any_of(lent_, [](const auto& entry) { return entry.second.empty(); })) return;
    ++last_;
    for (auto& [client, slots] : lent_) {
      content_[slots.back()] = last_;
      EXPECT_TRUE(table_.fill(client, slots.back(), last_));
      EXPECT_FALSE(table_.fill(client, slots.back(), last_));
      slots.pop_back();
    }
  }

  void lend() {
    for (const auto& [client, slot] : table_.lend()) {
      lent_.at(client).push_back(slot);
      content_[slot] = -1;  // the rank may write to it at any time
    }
    EXPECT_LE(content_.size(), 4);
    for (const std::int64_t needed : {table_.committed(), reading_}) {
      if (needed == 0) continue;
      EXPECT_EQ(table_.slots_of(needed).size(), 2);
      for (const auto& entry : table_.slots_of(needed)) EXPECT_EQ(content_[entry.second], needed);
    }
  }

  test::Dice dice_;
  SlotTable table_;
  std::map<int, std::vector<int>> lent_;
  std::map<int, std::int64_t> content_;
  int last_client_ = 0;
  std::int64_t last_ = 0;
  std::int64_t reading_ = 0;
};

TEST(SlotTable, NeverLendsASlotThatIsCommittedOrBeingReadAndNeverRunsDry) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    SlotModel model(seed);
    for (int step = 0; step < 300; ++step) model.step();
    EXPECT_GT(model.filled(), 10) << "seed " << seed;
  }
}

/// A leader and a follower that check in together.
struct TwoRanks {
  explicit TwoRanks(double every_seconds = 0)
      : leader({true, 0, every_seconds}, now), follower({false, 0, every_seconds}, now) {}

  Pacing::Decision check_in(const Pacing::Situation& first, const Pacing::Situation& second) {
    Pacing::Vote sum = leader.vote(first, now);
    std::ranges::transform(sum, follower.vote(second, now), sum.begin(), std::plus());
    follower.decide(step, sum, now);
    return leader.decide(step, sum, now);
  }

  Pacing::Time now = Pacing::Time() + 1h;
  std::int64_t step = 0;
  Pacing leader;
  Pacing follower;
};

constexpr Pacing::Situation kReady{.can_snapshot = true};

TEST(Pacing, ChecksInTwentyTimesASecondAndKeepsSnapshotsUnderOnePercent) {
  TwoRanks ranks;
  const Pacing::Time start = ranks.now;
  int check_ins = 0;
  Pacing::Duration stalled{};
  while (ranks.now < start + 100s) {
    ranks.now += 1ms;
    ranks.leader.note_step(1ms);
    ++ranks.step;
    ASSERT_EQ(ranks.leader.is_check_in_due(ranks.step), ranks.follower.is_check_in_due(ranks.step));
    if (!ranks.leader.is_check_in_due(ranks.step)) continue;
    ++check_ins;
    if (!ranks.check_in(kReady, kReady).snapshot) continue;
    ranks.leader.note_snapshot(ranks.now, ranks.now + 10ms, false);
    ranks.now += 10ms;
    stalled += 10ms;
  }
  EXPECT_NEAR(check_ins, 2000, 20);
  EXPECT_GT(stalled, 500ms);
  EXPECT_LT(stalled, 1s);
}

TEST(Pacing, TakesEverySnapshotThatFitsItsShareDespiteOneSlowCopy) {
  Pacing pacing({.is_leader = true, .snapshot_share = 0.02}, {});
  Pacing::Time now;
  for (int step = 1; step <= 100; ++step) {
    now += 1s;
    ASSERT_TRUE(pacing.decide(step, pacing.vote(kReady, now), now).snapshot) << step;
    const Pacing::Duration cost = step == 1 || step == 50 ? 300ms : 15ms;
    pacing.note_snapshot(now, now + cost, false);
    now += cost;
  }
}

TEST(Pacing, CostlyCheckInsBecomeRareAndCountAsSnapshotsDo) {
  Pacing pacing({.is_leader = true, .snapshot_share = 0.02}, {});
  Pacing::Time now;
  Pacing::Duration checking{};
  Pacing::Duration copying{};
  for (int step = 1; now < Pacing::Time(1000s); ++step) {
    now += 10ms;
    pacing.note_step(10ms);
    if (!pacing.is_check_in_due(step)) continue;
    pacing.note_check_in(2ms);
    now += 2ms;
    checking += 2ms;
    if (!pacing.decide(step, pacing.vote(kReady, now), now).snapshot) continue;
    pacing.note_snapshot(now, now + 30ms, false);
    now += 30ms;
    copying += 30ms;
  }
  EXPECT_LT(checking, 5200ms);
  EXPECT_GT(checking + copying, 19s);
  EXPECT_LT(checking + copying, 20100ms);
}

TEST(Pacing, CountingShortStepsComesOutOfTheShareButLeavesHalfOfIt) {
  const auto copying_in_100_seconds = [](Pacing::Duration step_time) {
    Pacing pacing({.is_leader = true, .snapshot_share = 0.02}, {});
    Pacing::Time now;
    Pacing::Duration counting{};
    Pacing::Duration copying{};
    for (int step = 1; now < Pacing::Time(100s); ++step) {
      now += step_time;
      counting += 10us;
      pacing.note_step(step_time);
      if (!pacing.is_check_in_due(step)) continue;
      pacing.note_counting(std::exchange(counting, {}));
      if (!pacing.decide(step, pacing.vote(kReady, now), now).snapshot) continue;
      pacing.note_snapshot(now, now + 5ms, false);
      now += 5ms;
      copying += 5ms;
    }
    return std::chrono::duration<double>(copying).count();
  };
  EXPECT_NEAR(copying_in_100_seconds(2ms), 1.5, 0.05);
  EXPECT_NEAR(copying_in_100_seconds(100us), 1.0, 0.05);
}

TEST(Pacing, AllSkipASnapshotForWhichOneHasNoSlotButNeverASave) {
  TwoRanks ranks(60);
  EXPECT_FALSE(ranks.check_in(kReady, {}).snapshot);
  EXPECT_TRUE(ranks.check_in(kReady, kReady).snapshot);
  EXPECT_FALSE(ranks.check_in({}, {}).save);
  const Pacing::Decision stopped = ranks.check_in({}, {.is_asked_to_stop = true});
  EXPECT_TRUE(stopped.stop && stopped.save);
  ranks.now += 60s;
  EXPECT_TRUE(ranks.check_in({}, {}).save);
  ranks.leader.note_snapshot(ranks.now, ranks.now, true);
  EXPECT_FALSE(ranks.check_in({}, {}).save);
}

TEST(Pacing, OneSignalThatReachesTheRanksAMomentApartSavesOnce) {
  constexpr Pacing::Situation kAsked{.is_asked_to_save = true};
  TwoRanks ranks;
  EXPECT_TRUE(ranks.check_in(kAsked, {}).save);
  ranks.now += 50ms;
  EXPECT_FALSE(ranks.check_in({}, kAsked).save);
  ranks.now += 50ms;
  EXPECT_TRUE(ranks.check_in({}, kAsked).save);
}

TEST(Finite, ACopyIsExactAndFindsANumberAtAnyPlaceAndAlignment) {
  test::Dice dice(2);
  for (int round = 0; round < 300; ++round) {
    std::vector<float> numbers(1 + dice.below(round % 2 == 0 ? 40 : 40'000));
    for (float& number : numbers) number = static_cast<float>(dice.below(1000)) - 500;
    const std::size_t from_edge = dice.below(std::min<std::size_t>(numbers.size(), 20));
    const std::array places{from_edge, numbers.size() - 1 - from_edge, numbers.size() / 2};
    const bool is_spoiled = dice.below(2) == 0;
    if (is_spoiled) numbers[places.at(dice.below(3))] = std::numeric_limits<float>::infinity();
    const std::string_view bytes(reinterpret_cast<char*>(numbers.data()), 4 * numbers.size());
    std::string memory(bytes.size() + 128, '#');
    const std::size_t offset = 4 * dice.below(16);
    const std::span to = std::span(memory).subspan(offset, bytes.size());
    EXPECT_EQ(copy_if_finite(bytes, to, formats::Element::kF32), !is_spoiled);
    EXPECT_TRUE(copy_if_finite(bytes, to, std::nullopt));
    EXPECT_EQ(memory, std::string(offset, '#').append(bytes).append(128 - offset, '#'));
  }
}

TEST(Finite, AgreesWithTheStandardLibraryWhereverTheNumberLies) {
  test::Dice dice(1);
  const auto check = [&]<class Number>(Number, formats::Element element) {
    using Limits = std::numeric_limits<Number>;
    for (const Number special : {Limits::max(), -Limits::max(), Limits::denorm_min(),
                                 Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN()}) {
      std::vector<Number> numbers(1 + dice.below(100), Number(-1.5));
      numbers[dice.below(numbers.size())] = special;
      const std::string_view bytes(reinterpret_cast<char*>(numbers.data()),
                                   numbers.size() * sizeof(Number));
      EXPECT_EQ(is_finite(element, bytes), std::isfinite(special)) << special;
    }
  };
  check(float{}, formats::Element::kF32);
  check(double{}, formats::Element::kF64);
  EXPECT_TRUE(is_finite(formats::Element::kF16, "\xff\xfb"));
  EXPECT_FALSE(is_finite(formats::Element::kF16, "\x01\xfc"));
  EXPECT_TRUE(is_finite(formats::Element::kBf16, "\x7f\x7f"));
  EXPECT_FALSE(is_finite(formats::Element::kBf16, "\x80\x7f"));
  EXPECT_TRUE(is_finite(formats::Element::kI16, "\xff\xff"));
}

}  // namespace
}  // namespace dtrain::runtime
