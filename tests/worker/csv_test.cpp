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

}  // namespace
}  // namespace dtrain
