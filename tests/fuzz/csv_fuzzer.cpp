#include "dtrain/formats/csv.h"
#include "tests/fuzz/fuzzing.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace dtrain;
  return test::accept_or_refuse(data, size, [](std::string_view content) {
    formats::CsvReader reader(content, "csv", {"y"});
    const std::size_t column = reader.column("y");
    std::int64_t line = reader.header().line;
    for (formats::CsvRow row; reader.next(row); line = row.line) {
      test::require(row.cells.size() == reader.header().cells.size() && row.line > line);
      reader.number(row, column);
    }
    reader.settle_marks();
  });
}
