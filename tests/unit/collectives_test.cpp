#include "launcher/supervisor/collectives.h"

#include <csignal>

#include "launcher/supervisor/blame.h"
#include "tests/support.h"

namespace dtrain::launch {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Group = CollectiveLog::Group;

/// A rank's all_reduces up to `entered`, of which those up to `done` have finished.
Group reduced(int done, int entered, std::string name = "0", std::vector<int> members = {}) {
  Group group{std::move(name), "nccl", std::move(members)};
  for (int number = std::max(done - 2, 1); number <= entered; ++number)
    group.calls.push_back({number, "all_reduce", 77, "Float", 1.0 * number, number <= done});
  return group;
}

RankHistory running(std::vector<Group> groups) {
  return {.progress = RankProgress{
              .stacks = "Thread 0x1 (most recent call first):\n  File \"a.py\", line 1 in item\n",
              .collectives = CollectiveLog{std::move(groups)}}};
}

std::string story_of(const History& history) {
  return find_divergence(history).value_or(Divergence{}).story;
}

TEST(Collectives, UnderNcclTheAbsentRankIsFoundThoughAllStacksAreAlike) {
  const Failure failure =
      assign_blame({running({reduced(411, 420)}), running({reduced(411, 411)}),
                    running({reduced(411, 412)}), running({reduced(411, 415)})});
  EXPECT_EQ(failure.rank, 1);
  EXPECT_EQ(failure.how,
            "hangs: rank 1 never entered all_reduce 412 (77 floats) that ranks 0, 2-3 wait in");
}

TEST(Collectives, ARankThatIsHeldUpInAnotherGroupIsNotTheCause) {
  EXPECT_EQ(
      story_of({running({reduced(5, 6)}), running({reduced(5, 5), reduced(2, 3, "1", {1, 2})}),
                running({reduced(5, 5), reduced(2, 2, "1", {1, 2})})}),
      "rank 2 never entered all_reduce 3 (77 floats) in the group of ranks 1-2 that rank 1 waits "
      "in");
  EXPECT_EQ(
      story_of({running({reduced(5, 5), reduced(2, 3, "1", {0, 2})}), running({reduced(5, 5)}),
                running({reduced(5, 5), reduced(2, 2, "1", {0, 2})})}),
      "rank 2 never entered all_reduce 3 (77 floats) in the group of ranks 0, 2 that rank 0 waits "
      "in");
}

TEST(Collectives, SiblingGroupsOfOneNameAreKeptApart) {
  Group wider = reduced(5, 5, "1", {2, 3});
  for (auto& call : wider.calls) call.elements = 20;
  EXPECT_THAT(story_of({running({reduced(5, 6, "1", {0, 1})}),
                        running({reduced(5, 5, "1", {0, 1})}), running({wider}), running({wider})}),
              HasSubstr("rank 1 never entered all_reduce 6"));
}

TEST(Collectives, ACycleOfSendsAndReceivesIsFoundBehindABystander) {
  const auto waiting = [](const std::string& name, int peer) {
    RankHistory rank = running({reduced(5, 5)});
    rank.progress.value().collectives.value().exchange = {name, peer};
    return rank;
  };
  EXPECT_THAT(
      story_of({waiting("recv", 1), waiting("recv", 2), waiting("recv", 1)}),
      HasSubstr("ranks 1-2 are in a deadlock: rank 1 waits to receive from rank 2, rank 2"));
  EXPECT_THAT(story_of({waiting("send", 1), waiting("recv", 0)}), IsEmpty());
}

TEST(Collectives, ADeadlockOfTwoGroupsNamesBoth) {
  const std::vector<int> all{0, 1, 2};
  EXPECT_EQ(story_of({running({reduced(5, 6)}), running({reduced(5, 5), reduced(0, 1, "1", all)}),
                      running({reduced(5, 6)})}),
            "rank 1 never entered all_reduce 6 (77 floats) that ranks 0, 2 wait in, and waits in "
            "all_reduce 1 (77 floats) of another group");
}

TEST(Collectives, ARankThatGaveNoAnswerIsNotCalledAbsentButOneThatExitedIs) {
  EXPECT_EQ(story_of({running({reduced(5, 6)}), {}}), "");
  const Failure failure = assign_blame({running({reduced(5, 6)}), {.end = RankEnd{}}});
  EXPECT_EQ(failure.rank, 1);
  EXPECT_EQ(failure.kind, FailureKind::kLeftEarly);
}

TEST(Collectives, NcclsWatchdogStandsInForTheRecorderOfTheRankThatItAborts) {
  const RankEnd aborted{
      .signal = SIGABRT,
      .stderr_tail =
          "terminate called after throwing an instance of 'c10::DistBackendError'\n"
          "  what():  [PG ID 0 PG GUID 0(default_pg) Rank 0] Watchdog caught collective operation "
          "timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=4, NumelOut=4, "
          "Timeout(ms)=600000)\n"
          "frame #6: clone + 0x43\n"};
  const Failure failure = assign_blame({{.end = aborted, .diagnosis = diagnose(aborted)},
                                        running({reduced(8, 9)}),
                                        running({reduced(8, 8)})});
  EXPECT_EQ(failure.rank, 2);
  EXPECT_THAT(failure.how,
              HasSubstr("never entered all_reduce 9 (4 elements) that ranks 0-1 wait in"));
}

TEST(Collectives, WhicheverRankStraysInWhicheverWayIsTheOneNamed) {
  test::Dice dice(12);
  for (int round = 0; round < 500; ++round) {
    const int ranks = 3 + static_cast<int>(dice.below(6));
    const int culprit = static_cast<int>(dice.below(static_cast<std::size_t>(ranks)));
    const int done = static_cast<int>(dice.below(50));
    const std::size_t way = dice.below(3);
    History history;
    for (int rank = 0; rank < ranks; ++rank) {
      Group group = reduced(done, done + 1 + static_cast<int>(dice.below(3)));
      const auto stuck = std::ranges::find(group.calls, done + 1, &CollectiveLog::Call::number);
      if (rank == culprit && way == 0) group.calls.erase(stuck, group.calls.end());
      if (rank == culprit && way == 1) stuck->name = "broadcast";
      if (rank == culprit && way == 2) stuck->elements = 78;
      history.push_back(running({group}));
    }
    const Failure failure = assign_blame(history);
    EXPECT_EQ(failure.rank, culprit) << failure.how;
    EXPECT_EQ(failure.kind, way == 0 ? FailureKind::kHang : FailureKind::kMismatch);
  }
}

std::vector<int> latecomers_if_late_by(double share, bool takes_turns) {
  std::vector<RankProgress> ranks;
  for (int rank = 0; rank < 4; ++rank) {
    Group group = reduced(0, 20);
    for (CollectiveLog::Call& call : group.calls) {
      if (rank == (takes_turns ? call.number % 4 : 2)) call.entered_at += share;
    }
    ranks.push_back({.rank = rank, .collectives = CollectiveLog{{group}}});
  }
  return find_latecomers(ranks);
}

TEST(Collectives, ALatecomerIsLastOftenAndByMuch) {
  EXPECT_THAT(latecomers_if_late_by(0.5, false), ElementsAre(2));
  EXPECT_THAT(latecomers_if_late_by(0.1, false), IsEmpty());
  EXPECT_THAT(latecomers_if_late_by(0.5, true), IsEmpty());
}

}  // namespace
}  // namespace dtrain::launch
