#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dtrain/files.h"
#include "dtrain/formats/numbers.h"

// Tables as spreadsheets save them. What refuses one throws an InputError that names file and line.
namespace dtrain::formats {

struct CsvRow {
  std::int64_t line = 0;           ///< On which it begins, counting from 1.
  std::vector<std::string> cells;  ///< Without the blanks around them.
};

class CsvReader {
 public:
  /// The header is the fullest of the first rows that has one of the `known` column names, and that
  /// also settles the separator. What stands above it is a title.
  CsvReader(std::string_view bytes, fs::path file, const std::vector<std::string>& known);

  const CsvRow& header() const { return header_; }
  bool has_title() const { return has_title_; }

  /// Refuses a name that the header lacks or has twice. Letter case counts only if it must.
  std::size_t column(const std::string& name) const;

  /// Reads the next row that is not empty. It has as many cells as the header.
  bool next(CsvRow& row);

  /// Nothing if the cell is text.
  std::optional<WrittenNumber> number(const CsvRow& row, std::size_t column);

  struct Marks {
    bool has_decimal_commas = false;
    char thousands = 0;  ///< A point or a comma. It also says what the ambiguous numbers mean.
  };
  /// Once all numbers are read: refuses them if their marks could mean either of two things.
  Marks settle_marks() const;

  [[noreturn]] void refuse_line(std::int64_t line, std::string_view problem) const;

 private:
  struct Cursor {
    std::size_t offset = 0;
    std::int64_t line = 1;
  };

  struct Example {
    std::int64_t line = 0;
    std::string cell;
  };

  /// The first number that uses a mark in each way.
  struct Uses {
    std::optional<Example> decimals;
    std::optional<Example> thousands;
    std::optional<Example> either;
  };

  bool read_row(Cursor& cursor, char separator, CsvRow& row) const;
  void find_header(Cursor start, std::string_view separators,
                   const std::vector<std::string>& known);

  fs::path file_;
  std::string text_;
  char separator_ = ',';
  Cursor cursor_;
  CsvRow header_;
  bool has_title_ = false;
  Uses point_;
  Uses comma_;
};

/// Whether a cell is empty, or has one of the usual words for a value that is not known.
bool is_missing_value(std::string_view cell);

/// Whether a spreadsheet would run `text`.
bool is_formula(std::string_view text);

/// `text` as one cell of a CSV file. A formula gets an apostrophe before it.
std::string csv_cell(std::string_view text);

}  // namespace dtrain::formats
