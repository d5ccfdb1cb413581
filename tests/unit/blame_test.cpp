#include "launcher/supervisor/blame.h"

#include <csignal>

#include "runtime/rank/error_file.h"
#include "tests/support.h"

namespace dtrain::launch {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kPeerClosed =
    "RuntimeError: [third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer "
    "[127.0.0.1]:4021";
constexpr const char* kDuring =
    "\nDuring handling of the above exception, another exception occurred:\n\n";

std::string traceback(const std::string& exception) {
  return "[rank1]: Traceback (most recent call last):\n"
         "[rank1]:   File \"train.py\", line 9, in <module>\n"
         "[rank1]:     step()\n"
         "[rank1]:     ~~~~^^\n"
         "[rank1]: " +
         exception + "\n";
}

RankEnd raised(const std::string& exception) {
  return {.exit_code = 1, .stderr_tail = traceback(exception)};
}

RankHistory ended(int order, const RankEnd& end, bool was_asked_to_stop = false) {
  return {.end = end,
          .diagnosis = end.succeeded() ? std::nullopt : std::optional(diagnose(end)),
          .end_order = order,
          .was_asked_to_stop = was_asked_to_stop};
}

TEST(Diagnosis, FindsTheExceptionAmongLaterNoise) {
  const Diagnosis found =
      diagnose({.exit_code = 1,
                .stderr_tail = traceback("ValueError: bad batch") +
                               "[W1225 10:00:00 ProcessGroup.cpp:1] not destroyed\n"
                               "Exception ignored in: <function Loader.__del__>\n" +
                               traceback("OSError: closed")});
  EXPECT_EQ(found.kind, FailureKind::kException);
  EXPECT_EQ(found.message, "ValueError: bad batch");
  EXPECT_THAT(found.quote, ElementsAre("Traceback (most recent call last):", HasSubstr("train.py"),
                                       "    step()", "ValueError: bad batch"));
}

TEST(Diagnosis, TheFirstErrorOfAChainTellsCauseFromVictim) {
  const auto kind_of = [](const std::string& first, const std::string& second) {
    return diagnose({.exit_code = 1, .stderr_tail = traceback(first) + kDuring + traceback(second)})
        .kind;
  };
  EXPECT_EQ(kind_of("ValueError: bad batch", kPeerClosed), FailureKind::kException);
  EXPECT_EQ(kind_of(kPeerClosed, "RuntimeError: step failed"), FailureKind::kLostPeer);
}

TEST(Diagnosis, ANetworkErrorOfTheProgramsOwnIsNoLostPeer) {
  EXPECT_EQ(diagnose(raised("ConnectionResetError: [Errno 104] Connection reset by peer")).kind,
            FailureKind::kException);
  EXPECT_EQ(diagnose(raised("TimeoutError: timed out")).kind, FailureKind::kException);
}

TEST(Diagnosis, AnOldTracebackDoesNotExplainASignalOrAnExit) {
  const Diagnosis killed = diagnose({.signal = SIGKILL, .stderr_tail = traceback(kPeerClosed)});
  EXPECT_EQ(killed.kind, FailureKind::kSignal);
  EXPECT_EQ(killed.message, "");
  EXPECT_EQ(
      diagnose({.exit_code = 3, .stderr_tail = traceback("KeyError: 1") + "no data\n"}).message,
      "no data");
}

TEST(Diagnosis, OutOfMemoryNeedsEvidence) {
  EXPECT_EQ(diagnose({.signal = SIGKILL}).kind, FailureKind::kSignal);
  EXPECT_EQ(diagnose({.signal = SIGKILL, .killed_for_memory = true}).kind,
            FailureKind::kOutOfMemory);
  EXPECT_EQ(diagnose(raised("torch.OutOfMemoryError: CUDA out of memory.")).kind,
            FailureKind::kOutOfMemory);
}

TEST(Diagnosis, AnyBytesGiveAShortAndHarmlessQuote) {
  const std::vector<std::string> pieces{traceback("E: x"),
                                        kDuring,
                                        "Traceback (most recent call last):\n",
                                        "[rank",
                                        "Fatal Python error: Aborted\n",
                                        "Current thread\n",
                                        "  at\n",
                                        "  File \"a.py\", line 1\n",
                                        "  what():  x\n",
                                        "WorkNCCL(SeqNum=",
                                        "PG GUID ",
                                        "E: DataLoader worker (pid 1)\n",
                                        "E: x in DataLoader worker\n",
                                        "\x1b[",
                                        "\r"};
  test::Dice dice(10);
  for (int round = 0; round < 1000; ++round) {
    RankEnd end{.exit_code = 1};
    if (dice.one_in(2)) end = {.signal = dice.one_in(2) ? SIGABRT : SIGSEGV};
    while (!dice.one_in(12))
      end.stderr_tail += dice.one_in(4) ? dice.bytes(600) : pieces[dice.below(pieces.size())];
    if (dice.one_in(4)) end.error_file = RecordedError{dice.bytes(20), end.stderr_tail}.to_json();
    const Diagnosis found = diagnose(end);
    EXPECT_LE(found.quote.size(), 12);
    EXPECT_THAT(found.quote,
                Not(Contains(testing::AnyOf(HasSubstr("\x1b"), HasSubstr("\n"), HasSubstr("\r")))));
  }
}

TEST(Diagnosis, WithAProbeAPrintedTracebackCountsOnlyIfNothingCameAfterIt) {
  RankEnd end{.exit_code = 1, .probed = RankEnd::Probed{.stdout_tail = traceback("KeyError: 1")}};
  EXPECT_EQ(diagnose(end).message, "KeyError: 1");
  end.probed->stepped_after_output.out = true;
  EXPECT_EQ(diagnose(end).kind, FailureKind::kExit);
  end.stderr_tail = traceback("KeyError: 2");
  end.probed->exit_message = "val.csv is missing";
  EXPECT_EQ(diagnose(end).message, "val.csv is missing");
}

TEST(Diagnosis, AQuoteHasTheProgramsOwnFrameHoweverDeepTheLibraryGoes) {
  for (const std::string own :
       {"/home/me/train.py", "/lib/python3.9/site-packages/mine/train.py"}) {
    for (int depth = 0; depth < 40; ++depth) {
      const std::string mine = "  File \"" + own + "\", line 3, in f\n";
      std::string theirs;
      for (int frame = 0; frame < depth; ++frame)
        theirs += "  File \"/lib/python3.9/site-packages/torch/nn.py\", line 1, in g\n    g()\n";
      const std::string header = "Traceback (most recent call last):\n";
      const auto has_own = Contains(HasSubstr(own));
      EXPECT_THAT(
          diagnose({.exit_code = 1, .stderr_tail = header + mine + theirs + "E: x\n"}).quote,
          has_own);
      const std::string crash = "Current thread 0x1 (most recent call first):\n" + theirs + mine;
      EXPECT_THAT(diagnose({.signal = SIGSEGV,
                            .stderr_tail = "Fatal Python error: Segmentation fault\n" + crash})
                      .quote,
                  has_own);
      EXPECT_THAT(assign_blame({{.progress = RankProgress{.stacks = crash}}}).quote, has_own);
    }
  }
}

TEST(Blame, ARankThatEndsLastCanBeTheCause) {
  const Failure failure =
      assign_blame({ended(1, raised(kPeerClosed)), ended(3, {.signal = SIGTERM}, true),
                    ended(2, raised("ValueError: bad batch"))});
  EXPECT_EQ(failure.rank, 2);
  EXPECT_THAT(failure.lost_peer, ElementsAre(0));
  EXPECT_THAT(failure.stopped, ElementsAre(1));
}

TEST(Blame, RecordedTimesBeatTheOrderOfExits) {
  const auto recorded = [](double time) {
    return RankEnd{.exit_code = 1,
                   .error_file = RecordedError{.message = "E: x", .time = time}.to_json()};
  };
  const Failure failure = assign_blame({ended(1, recorded(200)), ended(2, recorded(100), true)});
  EXPECT_EQ(failure.rank, 1);
  EXPECT_THAT(failure.also_failed, ElementsAre(0));
}

TEST(Blame, ARankThatReturnsEarlyIsTheCauseOfTheOthersErrors) {
  const Failure failure = assign_blame({ended(2, raised(kPeerClosed)), ended(1, {})});
  EXPECT_EQ(failure.rank, 1);
  EXPECT_EQ(failure.kind, FailureKind::kLeftEarly);
  EXPECT_EQ(failure.exit_code, 1);
}

RankHistory still_running(const std::vector<std::string>& files, std::int64_t phases_entered = 0) {
  std::string stacks =
      "Thread 0x1 (most recent call first):\n  File \"threading.py\", line 1 in wait\n\n"
      "Current thread 0x2 (most recent call first):\n";
  for (const std::string& file : files) stacks += "  File \"" + file + "\", line 7 in f\n";
  return {.progress = RankProgress{.phases_entered = phases_entered, .stacks = stacks}};
}

constexpr const char* kCollective = "/site-packages/torch/distributed/distributed_c10d.py";

TEST(Straggler, TheOddStackOutIsNamedAndTheOthersAreGrouped) {
  const Failure failure =
      assign_blame({still_running({"a.py"}), still_running({"b.py"}), still_running({"a.py"})});
  EXPECT_EQ(failure.rank, 1);
  EXPECT_EQ(failure.exit_code, 124);
  EXPECT_THAT(failure.quote, ElementsAre(HasSubstr("b.py")));
  EXPECT_THAT(failure.context, ElementsAre(AllOf(HasSubstr("ranks 0, 2"), HasSubstr("a.py"))));
}

TEST(Straggler, ARankInACollectiveIsOnlyWaitingEvenIfItIsAlone) {
  EXPECT_EQ(assign_blame({still_running({kCollective, "a.py"}), still_running({"a.py"}),
                          still_running({"a.py"})})
                .rank,
            1);
}

TEST(Straggler, BeingStoppedBeatsBeingBehind) {
  History history{still_running({}, 9), still_running({}, 8), still_running({}, 9)};
  EXPECT_EQ(assign_blame(history).rank, 1);
  history[2].paused_by = SIGSTOP;
  EXPECT_EQ(assign_blame(history).rank, 2);
}

TEST(Straggler, WhenNoneStandsOutTheVerdictSaysSo) {
  EXPECT_THAT(assign_blame({still_running({"a.py"}), still_running({"a.py"})}).how,
              HasSubstr("none stands out"));
}

TEST(Straggler, AnExceptionFromASigtermHandlerDoesNotHideTheHang) {
  RankHistory waiting = ended(1, raised("SignalException: got SIGTERM"), true);
  waiting.progress = still_running({kCollective}).progress;
  EXPECT_EQ(assign_blame({waiting, still_running({"a.py"})}).rank, 1);
}

TEST(Verdict, ListsOfRanksAreShort) {
  EXPECT_EQ(describe_ranks({3}), "rank 3");
  EXPECT_EQ(describe_ranks({0, 1, 2, 5, 7, 8}), "ranks 0-2, 5, 7-8");
}

}  // namespace
}  // namespace dtrain::launch
