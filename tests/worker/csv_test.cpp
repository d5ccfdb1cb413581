#include "dtrain/formats/csv.h"

#include "dtrain/text.h"
#include "tests/support.h"

namespace dtrain {
namespace {

TEST(Csv, AnyCellsComeBackUnderAnySeparatorTitleAndLineEnd) {
  test::Dice dice(8);
  for (int round = 0; round < 500; ++round) {
    const std::string separator(1, ",;\t|"[dice.below(4)]);
    const std::string end = dice.one_in(2) ? "\n" : "\r\n";
    std::string text = dice.one_in(3) ? "\xEF\xBB\xBF" : "";
    if (dice.one_in(2)) text += "Target, by month" + end + end;
    text += join({"a", "b c", "Target"}, separator) + end;
    std::vector<std::vector<std::string>> rows(1 + dice.below(4));
    for (auto& row : rows) {
      std::vector<std::string> written;
      for (int column = 0; column < 3; ++column) {
        row.push_back("<" + dice.text(6, "x1 ,;\t|\"\n") + ">");
        written.push_back('"' + replace_all(row.back(), "\"", "\"\"") + '"');
      }
      text += (dice.one_in(3) ? separator + separator + end : "") + join(written, separator) + end;
    }

    formats::CsvReader reader(text, "table", {"target"});
    EXPECT_EQ(reader.column("target"), 2) << text;
    std::vector<std::vector<std::string>> found;
    for (formats::CsvRow row; reader.next(row);) found.push_back(row.cells);
    EXPECT_EQ(found, rows) << text;
  }
}

TEST(Csv, ANumberComesBackUnderAnyMarks) {
  test::Dice dice(9);
  for (int round = 0; round < 2000; ++round) {
    const std::vector<std::pair<std::string, std::string>> styles{
        {",", "."}, {".", ","}, {" ", ","}, {" ", "."}, {"'", "."}, {"\u202F", ","}, {"", ","}};
    const auto& [thousands, decimal] = styles[dice.below(styles.size())];
    const std::string whole = std::to_string(1000 + dice.below(dice.one_in(2) ? 9000 : 2000000000));
    const std::string sign = dice.one_in(3) ? "-" : "";
    const std::string fraction = std::to_string(dice.below(10000));
    std::string written = whole;
    for (auto at = std::ssize(whole) - 3; at > 0; at -= 3) written.insert(at, thousands);
    written = sign + written + decimal + fraction;
    const auto number = formats::read_number(written);
    ASSERT_TRUE(number && !number->is_ambiguous) << written;
    EXPECT_EQ(number->value, std::stod(sign + whole + "." + fraction)) << written;
  }
  EXPECT_EQ(formats::read_number("12,34,567")->value, 1234567);
  EXPECT_TRUE(formats::read_number("1,965")->is_ambiguous);
  EXPECT_FALSE(formats::read_number("0,965")->is_ambiguous);
  for (const char* text : {"1 96", "12,34.5", "1.2.3", "1,234 567", "1 965 kg", "1,,234", " ", "-"})
    EXPECT_FALSE(formats::read_number(text)) << text;
}

}  // namespace
}  // namespace dtrain
