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

TEST(Text, ControlsBeyondAsciiAreEscapedAndOtherTextIsKept) {
  EXPECT_EQ(printable("\xc2\x9b|\x9b|\xe0\x82\x9b"), "\\u009b|\\x9b|\xe0\\x82\\x9b");
  EXPECT_EQ(printable("\u202e\u202c\u2066\u2069\u200e\u200f\u061c\u2028\u2029"),
            R"(\u202e\u202c\u2066\u2069\u200e\u200f\u061c\u2028\u2029)");
  const std::string ordinary = "\u00db \u011b \u2588 \u05d0 \u200d \u202f \U0001f600";
  EXPECT_EQ(printable(ordinary), ordinary);
}

TEST(Text, PrintableTextStaysAsItIs) {
  test::Dice dice(3);
  for (int round = 0; round < 2000; ++round) {
    const std::string once = printable(dice.text(8, "a\n\xc2\x9b\xe2\x80\xae\xf0\x9f\xed\xa0"));
    EXPECT_EQ(printable(once), once);
    EXPECT_FALSE(contains(once, "\xc2\x9b") || contains(once, "\xe2\x80\xae"));
  }
}

TEST(Text, CuttingSplitsNoCharacter) {
  const std::string text = "a\u011b\u2588\U0001f600b\U0001f600\u011b";
  for (std::size_t bytes = 0; bytes <= text.size() + 1; ++bytes) {
    for (const std::string_view part : {head_of(text, bytes), tail_of(text, bytes)}) {
      EXPECT_LE(part.size(), bytes);
      EXPECT_GE(part.size() + 3, bytes);
      EXPECT_EQ(printable(part), part);
    }
    EXPECT_FALSE(is_utf8_continuation(text[head_of(text, bytes).size()]));
  }
  EXPECT_EQ(in_quotes(std::string(198, 'a') + "\u2588"), "'" + std::string(198, 'a') + "...'");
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
