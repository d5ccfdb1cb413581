#include "launcher/output/line_merger.h"

#include "dtrain/text.h"
#include "tests/support.h"

namespace dtrain::launch {
namespace {

class LineMergerTest : public testing::Test {
 protected:
  LineMerger merger;
  const LineMerger::Source a = merger.open("a:");
  const LineMerger::Source b = merger.open("b:");
};

TEST_F(LineMergerTest, LinesStayWholeHoweverTheyAreCut) {
  test::Dice dice(8);
  std::map<LineMerger::Source, std::string> unsent;
  std::map<char, std::string> expected;
  for (int line = 0; line < 1000; ++line) {
    const bool from_a = dice.one_in(2);
    const std::string text = replace_all(dice.bytes(40), "\n", "") + "\n";
    unsent[from_a ? a : b] += text;
    expected[from_a ? 'a' : 'b'] += text;
  }
  while (!unsent[a].empty() || !unsent[b].empty()) {
    const auto source = dice.one_in(2) ? a : b;
    const std::size_t size = dice.below(60);
    merger.append(source, unsent[source].substr(0, size));
    unsent[source].erase(0, size);
  }
  std::map<char, std::string> received;
  for (const std::string& line : split(merger.take(), '\n')) {
    if (!line.empty()) received[line[0]] += line.substr(2) + "\n";
  }
  EXPECT_EQ(received, expected);
}

TEST_F(LineMergerTest, OnlyALineOverTheLimitIsSplit) {
  const std::string longest(LineMerger::kMaxLineBytes, 'x');
  merger.append(a, longest);
  merger.append(a, "\n");
  EXPECT_TRUE(merger.take() == "a:" + longest + "\n");
  merger.append(a, longest + "y\n");
  EXPECT_TRUE(merger.take() == "a:" + longest + std::string(LineMerger::kSplitMark) + "\na:y\n");
}

TEST_F(LineMergerTest, ALastLineGetsANewlineOnlyIfMoreFollows) {
  merger.append(a, "end");
  merger.close(a);
  EXPECT_EQ(merger.take(), "a:end");
  merger.append(b, "next\n");
  EXPECT_EQ(merger.take(), "\nb:next\n");
}

TEST_F(LineMergerTest, InAPipeARevealedLineIsBrokenOff) {
  merger.append(a, "(Pdb) ");
  merger.reveal(a);
  merger.append(b, "other\n");
  merger.append(a, "42\n");
  EXPECT_EQ(merger.take(), "a:(Pdb) \nb:other\na:42\n");
}

TEST_F(LineMergerTest, InAPipeAProgressBarShowsItsEarlierStates) {
  merger.append(a, "\r10%\r20%");
  merger.reveal_overwritten(a);
  merger.append(b, "other\n");
  merger.append(a, "\r\n");
  EXPECT_EQ(merger.take(), "a:\r10%\rb:other\na:20%\r\n");
}

TEST_F(LineMergerTest, OnATerminalAnUnfinishedLineIsRedrawnBelowOthers) {
  merger.set_terminal({.columns = 80});
  merger.append(a, "10%\r20%");
  merger.reveal(a);
  EXPECT_EQ(merger.take(), "a:10%\ra:20%");
  merger.append(b, "other\n");
  EXPECT_EQ(merger.take(), "\r\x1b[Kb:other\na:20%");
  merger.append(a, "\r");
  merger.reveal(a);
  merger.append(a, "\n");
  EXPECT_EQ(merger.take(), "\r\n");
}

TEST_F(LineMergerTest, ALineThatHasWrappedIsNotErased) {
  merger.set_terminal({.columns = 10});
  merger.append(a, "0123456789");
  merger.reveal(a);
  merger.append(b, "other\n");
  EXPECT_EQ(merger.take(), "a:0123456789\nb:other\n");
}

TEST_F(LineMergerTest, AnEndlessProgressBarIsNeverSplit) {
  merger.set_terminal({.columns = 80});
  for (int update = 0; update < 3000; ++update) {
    merger.append(a, "\r" + std::string(1000, '#'));
    merger.reveal(a);
    ASSERT_FALSE(contains(merger.take(), "\n"));
  }
}

}  // namespace
}  // namespace dtrain::launch
