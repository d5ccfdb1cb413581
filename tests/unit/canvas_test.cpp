#include "launcher/output/canvas.h"

#include "dtrain/text.h"
#include "launcher/output/line_merger.h"
#include "tests/support.h"

namespace dtrain::launch {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

std::string settled(Canvas& canvas) {
  for (int call = 0; call < 3; ++call) canvas.settle();
  return canvas.take().text;
}

TEST(Canvas, OrdinaryTextPassesAtOnce) {
  Canvas canvas;
  const std::string text = "one\n\n\x1b[31mred\x1b[0m\n(Pdb) ";
  canvas.write(text);
  EXPECT_EQ(canvas.take().text, text);
  EXPECT_FALSE(canvas.holds_rows());
}

TEST(Canvas, ABlankLineAndAFinishedBarPassOnceTheyAreLeft) {
  Canvas canvas;
  canvas.write("\r10%\r100%\r\n\n");
  EXPECT_EQ(settled(canvas), "100%\n\n");
  EXPECT_FALSE(canvas.holds_rows());
}

TEST(Canvas, ALineThatBecomesABarIsTakenBack) {
  Canvas canvas;
  canvas.write("0%");
  EXPECT_EQ(canvas.take().text, "0%");
  canvas.write("\r5%");
  EXPECT_TRUE(canvas.take().retracts);
  EXPECT_THAT(canvas.drawing(), ElementsAre("5%"));
}

TEST(Canvas, NestedBarsStayInPlaceHoweverSlowTheyAre) {
  Canvas canvas;
  canvas.write("\router");
  for (int step = 0; step < 3; ++step) {
    canvas.write(strf("\n\rinner {}\x1b[A", step));
    EXPECT_EQ(settled(canvas), "");
  }
  EXPECT_THAT(canvas.drawing(), ElementsAre("outer", "inner 2"));
  canvas.write("\n\r       \r\x1b[A\router done\n");
  canvas.release();
  EXPECT_EQ(canvas.take().text, "outer done\n");
}

TEST(Canvas, ADrawingWithAHiddenCursorStaysInPlaceBelowItsMessages) {
  Canvas canvas;
  canvas.write("\x1b[?25ltitle\nstep 1");
  EXPECT_EQ(settled(canvas), "");
  const std::string erase = "\r\x1b[2K\x1b[1A\x1b[2K";
  canvas.write(erase + "message\ntitle\nstep 2");
  canvas.settle();
  canvas.write(erase + "title\nstep 3");
  EXPECT_EQ(settled(canvas), "message\n");
  canvas.write("\n\x1b[?25hdone\n");
  EXPECT_EQ(canvas.take().text, "title\nstep 3\ndone\n");
}

TEST(Canvas, ALineEditorKeepsTheCursor) {
  Canvas canvas;
  const std::string text = "\x1b[?2004h(Pdb) ab\r\x1b[C\x1b[K";
  canvas.write(text);
  EXPECT_EQ(canvas.take().text, text);
  EXPECT_THAT(canvas.drawing(), IsEmpty());
}

TEST(Canvas, ALineOfAnyLengthPassesWhole) {
  Canvas canvas;
  std::string passed;
  for (int part = 0; part < 17; ++part) {
    canvas.write(std::string(1000, 'x'));
    passed += canvas.take().text;
  }
  canvas.write("\n");
  EXPECT_TRUE(passed + canvas.take().text == std::string(17'000, 'x') + "\n");
}

/// A terminal that knows only what a merger may send for confined sources.
class Screen {
 public:
  void show(std::string_view bytes) {
    for (; !bytes.empty(); bytes.remove_prefix(1)) {
      if (bytes[0] == '\x1b') {
        const std::size_t end = bytes.find_first_not_of("0123456789;?", 2);
        obey(bytes.substr(2, end - 2), bytes[end]);
        bytes.remove_prefix(end);
      } else if (bytes[0] == '\n' || bytes[0] == '\r') {
        column_ = 0;
        if (bytes[0] == '\n' && ++row_ == rows.size()) rows.emplace_back();
      } else {
        rows[row_].replace(column_++, 1, 1, bytes[0]);
      }
    }
  }

  std::vector<std::string> rows{""};

 private:
  void obey(std::string_view count, char command) {
    ASSERT_TRUE(contains("AJKhlm", {&command, 1})) << command;
    if (command == 'A') row_ -= static_cast<std::size_t>(to_integer(count).value_or(1));
    if (command == 'J') rows.resize(row_ + 1);
    if (command == 'J' || command == 'K') rows.at(row_).resize(column_);
  }

  std::size_t row_ = 0;
  std::size_t column_ = 0;
};

using RowsByLabel = std::map<std::string, std::vector<std::string>>;

/// The rows that are not those of the sources `a` and `b`.
RowsByLabel other_rows(const Screen& screen) {
  RowsByLabel found;
  for (const std::string& row : screen.rows) {
    const std::string label = row.substr(0, row.find(':') + 1);
    if (!row.empty() && label != "a:" && label != "b:") found[label].push_back(row);
  }
  return found;
}

// The second merger is a launcher's, which gets the first one's output from a host.
TEST(Canvas, NoSequenceHarmsAnotherSourcesLines) {
  const std::vector<std::string> pieces{
      "bar",       "bar",       "\r",          "\n",      "\n",     "\x1b[A",  "\x1b[9A",
      "\x1b[F",    "\x1b[2B",   "\x1b[K",      "\x1b[2K", "\x1b[J", "\x1b[1J", "\x1b[2J",
      "\x1b[H",    "\x1b[3;1H", "\x1b[2M",     "\x1b[5d", "\x1bM",  "\033c",   "\x1b[?25l",
      "\x1b[?25h", "\0338",     "\x1b[?1049h", "\x1b[1m", "\x1b[u", "\x1b[2T", "\x1b[1;2r"};
  test::Dice dice(6);
  for (int round = 0; round < 200; ++round) {
    LineMerger host;
    LineMerger launcher;
    for (LineMerger* merger : {&host, &launcher}) merger->set_terminal({.columns = 500, .rows = 6});
    const std::array wild{host.open_confined("a:"), host.open_confined("b:")};
    const auto tame = host.open_confined("tame:");
    const auto from_host = launcher.open_confined("");
    const auto own = launcher.open_confined("own:");
    Screen screen;
    const auto pass_on = [&] {
      if (round % 2 == 0) return screen.show(host.take());
      launcher.append(from_host, host.take());
      screen.show(launcher.take());
    };
    RowsByLabel expected;
    for (int turn = 0; turn < 200; ++turn) {
      const auto source = wild.at(dice.below(2));
      for (const char byte : pieces[dice.below(pieces.size())]) host.append(source, {&byte, 1});
      if (dice.one_in(3)) host.reveal(source);
      std::array{&host, &launcher}.at(dice.below(2))->tick();
      if (dice.one_in(8)) {
        host.append(tame, strf("{}\n", turn));
        expected["tame:"].push_back(strf("tame:{}", turn));
      }
      if (round % 2 == 1 && dice.one_in(8)) {
        launcher.append(own, strf("{}\n", turn));
        expected["own:"].push_back(strf("own:{}", turn));
      }
      pass_on();
    }
    for (const auto source : wild) host.close(source);
    pass_on();
    launcher.close(from_host);
    screen.show(launcher.take());
    ASSERT_EQ(other_rows(screen), expected) << "round " << round;
  }
}

}  // namespace
}  // namespace dtrain::launch
