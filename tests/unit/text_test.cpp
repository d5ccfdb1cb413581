#include "dtrain/text.h"

#include "dtrain/config/scalar.h"
#include "dtrain/terminal.h"
#include "tests/support.h"

namespace dtrain {
namespace {

TEST(Text, SplitAndJoinAreInverse) {
  test::Dice dice(1);
  for (int round = 0; round < 500; ++round) {
    const std::string text = dice.text(12, "ab,");
    EXPECT_EQ(join(split(text, ','), ","), text);
  }
}

TEST(Text, ASwapIsOneSlip) {
  EXPECT_EQ(edit_distance("epochs", "epcohs"), 1);
  EXPECT_EQ(edit_distance("epochs", "epoch"), 1);
  EXPECT_EQ(edit_distance("", "abc"), 3);
  EXPECT_EQ(nearest("Momentom", {"name", "momentum", "nesterov"}), "momentum");
}

TEST(Text, ControlCharactersDoNotReachTheTerminal) {
  EXPECT_EQ(in_quotes("a\x1b[2J\nb"), "'a\\x1b[2J\\nb'");
  EXPECT_EQ(without_escapes("\x1b[1;31mred\x1b[0m\x1b["), "red");
}

TEST(Text, DurationsReadNaturally) {
  EXPECT_EQ(format_seconds(0.44), "0.4 s");
  EXPECT_EQ(format_seconds(3), "3 s");
  EXPECT_EQ(format_seconds(59.7), "1 min 00 s");
  EXPECT_EQ(format_seconds(7620), "2 h 07 min");
}

TEST(Scalar, IntegersAsPeopleWriteThem) {
  for (const auto* text : {"1000", "+1000", "1_000", "1e3", "1000.0", "01000"}) {
    EXPECT_EQ(config::parse_integer(text), 1000) << text;
  }
  for (const auto* text : {"", "1.5", "1,000", "_1", "1__0", "0x10", "1e30", "+-1", "nan", "3 4"}) {
    EXPECT_EQ(config::parse_integer(text), std::nullopt) << text;
  }
}

TEST(Scalar, NumbersSurviveBeingWritten) {
  std::mt19937_64 random(2);
  for (int round = 0; round < 2000; ++round) {
    const auto value = std::bit_cast<double>(random());
    if (!std::isnormal(value)) continue;
    EXPECT_EQ(config::parse_number(config::format_number(value)), value);
  }
  EXPECT_EQ(config::format_number(1e-5), "1.0e-05");
}

}  // namespace
}  // namespace dtrain
