#include "runtime/session/check_in.h"

#include "tests/unit/scenario.h"

namespace dtrain::runtime {
namespace {

using namespace std::chrono_literals;
using launch::scenario::Event;

/// The ranks of one job, each with a core of its own.
class CheckInStory final : public launch::scenario::Story {
  struct Rank {
    CheckIn core;
    CheckIn::Vote vote{.can_snapshot = true};
    CheckIn::Copies copies{.are_whole = true, .alike = 0};
  };

  void tell(const Event& event) override {
    const auto rank = [&]() -> Rank& { return ranks_.at(event.integer("rank")); };
    const std::map<std::string, std::function<void()>> verbs{
        {"job",
         [&] {
           const CheckIn::Options options{event.integer("every"), event.number("seconds", 0), 1e-9,
                                          event.integer("watches_loss") == 1};
           ranks_.assign(event.integer("ranks", 2), {CheckIn(options, now)});
           may_keep_apart_ = event.integer("may_keep_apart") == 1;
         }},
        {"restore",
         [&] {
           for (Rank& one : ranks_) {
             one.core.go_on_after(event.integer("step"));
             one.core.forget_stop();
             one.vote.stop_signal = 0;
           }
         }},
        {"steps",
         [&] {
           for (int count = event.integer("count", 1); count > 0; --count)
             step(event.integer("stride", 1), launch::from_seconds(event.number("seconds", 0.1)));
         }},
        {"signal", [&] { rank().vote.stop_signal = event.signal(); }},
        {"ask_to_save", [&] { rank().vote.is_asked_to_save = true; }},
        {"no_slot", [&] { rank().vote.can_snapshot = false; }},
        {"save_is_slow", [&] { rank().vote.is_busy = true; }},
        {"save_ends", [&] { rank().vote.is_busy = false; }},
        {"free_slot", [&] { rank().vote.can_snapshot = true; }},
        {"copy_fails", [&] { rank().copies.are_whole = false; }},
        {"holds_other_state", [&] { rank().copies.alike = 1; }},
        {"holds_other_values", [&] { rank().copies.balance = 7; }},
        {"copies_other_step", [&] { rank().copies.steps = {2, 2}; }},
        {"accumulates", [&] { rank().vote.place = CheckIn::Place::kBad; }},
        {"ends_pass", [&] { rank().vote.place = CheckIn::Place::kEndOfPass; }},
        {"updates", [&] { rank().vote.place = CheckIn::Place::kGood; }},
        {"leaves", [&] { rank().vote.any_has_left = true; }},
        {"not_finite", [&] { rank().copies.not_finite = {event.integer("rank"), "weight"}; }}};
    verbs.at(event.verb)();
  }

  void step(int stride, CheckIn::Duration time) {
    now += time;
    const std::int64_t number = ranks_[0].core.step() + stride;
    const auto runs = [](const Rank& rank) { return !rank.vote.any_has_left; };
    const auto due = std::ranges::count_if(
        ranks_, [&](Rank& rank) { return runs(rank) && rank.core.end_step(number, time); });
    if (due == 0 && std::ranges::any_of(ranks_, runs)) return;
    EXPECT_EQ(due, std::ranges::count_if(ranks_, runs));
    std::optional<CheckIn::Vote> all;
    for (Rank& rank : ranks_) {
      const CheckIn::Vote vote = rank.core.vote(rank.vote, now);
      all ? all->merge(vote) : void(all = vote);
      rank.vote.is_asked_to_save = false;
    }
    const CheckIn::Decision decision = ranks_[0].core.decide(all.value(), now);
    for (Rank& rank : ranks_) rank.core.adopt(decision, now);
    if (decision.common_step) {
      lines_.push_back(strf("all are after step {}", ranks_.back().core.step()));
      if (decision.save) lines_.push_back(copy(true));
      return;
    }
    if (decision.checks_in_at_next_pass)
      lines_.push_back(strf("step {}: at the next pass", number));
    if (decision.is_overdue) lines_.push_back(strf("step {}: overdue", number));
    if (decision.save || decision.snapshot)
      lines_.push_back(strf("step {}: {}", number, copy(decision.save)));
    if (const int signal = ranks_.back().core.stop_signal())
      lines_.push_back(strf("step {}: stop on {}", number, signal_name(signal)));
  }

  std::string copy(bool is_for_disk) {
    CheckIn::Copies all{.are_whole = true, .alike = ranks_.back().copies.alike};
    for (Rank& rank : ranks_) {
      all.merge(rank.copies);
      rank.core.note_snapshot(now, now + 1ms, is_for_disk);
    }
    switch (ranks_[0].core.judge(all, is_for_disk, may_keep_apart_)) {
      case CheckIn::Judgement::kKeep:
        return is_for_disk ? "save" : "snapshot";
      case CheckIn::Judgement::kDrop:
        return "drop the copy";
      case CheckIn::Judgement::kDivideNothing:
        return "copy again, each rank all of its own";
      case CheckIn::Judgement::kRefuse:
        return strf("refuse the state of rank {}", all.not_finite.value().rank);
      case CheckIn::Judgement::kRefuseSteps:
        return "refuse ranks at different steps";
    }
    return "";
  }

  launch::Time deadline() const override { return launch::kNever; }
  void tick() override {}
  std::vector<std::string> take_actions() override { return std::exchange(lines_, {}); }

  std::vector<Rank> ranks_;
  bool may_keep_apart_ = false;
  std::vector<std::string> lines_;
};

TEST(CheckIn, PlaysItsScenarios) {
  launch::scenario::expect_all_play_as_written<CheckInStory>("check_in");
}

/// One rank that trains for some time, and what that has cost it.
struct PacedRank {
  struct Costs {
    CheckIn::Duration step{};
    CheckIn::Duration snapshot{};
    CheckIn::Duration check_in{};
    CheckIn::Duration counting{};
  };

  void train(CheckIn::Duration time, const Costs& costs) {
    CheckIn::Duration counted{};
    for (const CheckIn::Time end = now + time; now < end;) {
      now += costs.step;
      counted += costs.counting;
      if (!core.end_step(core.step() + 1, costs.step)) continue;
      ++check_ins;
      core.note_counting(std::exchange(counted, {}));
      const CheckIn::Decision decision = core.decide(core.vote({.can_snapshot = true}, now), now);
      core.adopt(decision, now);
      core.note_check_in(costs.check_in);
      now += costs.check_in;
      if (!decision.snapshot) continue;
      ++snapshots;
      core.note_snapshot(now, now + costs.snapshot, false);
      now += costs.snapshot;
    }
  }

  CheckIn core{{.snapshot_share = 0.02}, {}};
  CheckIn::Time now;
  int check_ins = 0;
  int snapshots = 0;
};

TEST(CheckIn, ComesTwentyTimesASecondAndKeepsSnapshotsUnderOnePercent) {
  PacedRank rank{CheckIn({}, {})};
  rank.train(100s, {.step = 1ms, .snapshot = 10ms});
  EXPECT_NEAR(rank.check_ins, 2000, 20);
  EXPECT_GT(rank.snapshots * 10ms, 500ms);
  EXPECT_LT(rank.snapshots * 10ms, 1s);
}

TEST(CheckIn, TakesEverySnapshotThatFitsItsShareDespiteOneSlowCopy) {
  PacedRank rank;
  for (int step = 1; step <= 100; ++step)
    rank.train(1s, {.step = 1s, .snapshot = step == 1 || step == 50 ? 300ms : 15ms});
  EXPECT_EQ(rank.snapshots, 100);
}

TEST(CheckIn, BecomesRareWhereItIsCostlyAndCountsAsSnapshotsDo) {
  PacedRank rank;
  rank.train(1000s, {.step = 10ms, .snapshot = 30ms, .check_in = 2ms});
  const auto checking = rank.check_ins * 2ms;
  EXPECT_LT(checking, 5200ms);
  EXPECT_GT(checking + rank.snapshots * 30ms, 19s);
  EXPECT_LT(checking + rank.snapshots * 30ms, 20100ms);
}

TEST(CheckIn, CountingShortStepsComesOutOfTheShareButLeavesHalfOfIt) {
  const auto copying_in_100_seconds = [](CheckIn::Duration step) {
    PacedRank rank;
    rank.train(100s, {.step = step, .snapshot = 5ms, .counting = 10us});
    return rank.snapshots * 0.005;
  };
  EXPECT_NEAR(copying_in_100_seconds(2ms), 1.5, 0.05);
  EXPECT_NEAR(copying_in_100_seconds(100us), 1.0, 0.05);
}

TEST(CheckIn, FingerprintsMayAddHalfAsMuchAgain) {
  const auto next_snapshot_after = [](CheckIn::Duration comparing) {
    CheckIn core({.snapshot_share = 0.02}, {});
    CheckIn::Time now;
    // Only the second counts in full, since one slow snapshot says little.
    for (int round = 0; round < 2; ++round)
      core.note_snapshot(now, now + 20ms + comparing, false, comparing);
    while (!core.decide({.can_snapshot = true}, now).snapshot) now += 10ms;
    return std::chrono::duration<double>(now.time_since_epoch()).count();
  };
  EXPECT_NEAR(next_snapshot_after(10ms), next_snapshot_after(0ms), 0.03);
  EXPECT_NEAR(next_snapshot_after(40ms), 2 * next_snapshot_after(0ms), 0.03);
}

// A tree merges them in whichever order they arrive.
TEST(CheckIn, VotesMergeAlikeInAnyOrder) {
  test::Dice dice(3);
  const auto merged = [](const std::vector<CheckIn::Vote>& votes) {
    CheckIn::Vote all = votes[0];
    for (const CheckIn::Vote& vote : votes) all.merge(vote);
    return std::tuple(all.stop_signal, all.is_asked_to_save, all.can_snapshot, all.is_busy,
                      all.nanoseconds);
  };
  for (int round = 0; round < 200; ++round) {
    std::vector<CheckIn::Vote> votes(1 + dice.below(5));
    for (CheckIn::Vote& vote : votes) {
      vote = {std::array{0, 0, SIGINT, SIGTERM}.at(dice.below(4)), dice.one_in(4), !dice.one_in(4),
              dice.one_in(4), static_cast<std::int64_t>(dice.below(100))};
    }
    const auto first = merged(votes);
    std::ranges::rotate(votes, votes.begin() + static_cast<int>(dice.below(votes.size())));
    EXPECT_EQ(merged(votes), first);
  }
}

}  // namespace
}  // namespace dtrain::runtime
