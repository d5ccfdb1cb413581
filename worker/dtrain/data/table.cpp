// The format csv.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/data/fingerprint.h"
#include "dtrain/data/readers.h"
#include "dtrain/formats/csv.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

/// A column while it is read. A value of a categorical one is the number of its text.
struct ColumnCells {
  struct Text {
    std::size_t number = 0;
    std::int64_t first_line = 0;
    std::int64_t rows = 0;
  };

  Column column;
  std::size_t place = 0;
  bool is_target = false;
  std::map<std::string, Text> texts;
  std::vector<double> values;
  std::map<char, std::vector<std::size_t>> ambiguous;  // the places of those such as 1,965, by mark
};

/// A program that saves whole numbers as floats writes the class 1 as 1.0.
std::string without_zero_fraction(const std::string& cell) {
  const std::size_t mark = cell.find_last_not_of('0');
  const bool has_one = mark != std::string::npos && (cell[mark] == '.' || cell[mark] == ',') &&
                       to_integer(cell.substr(0, mark));
  return has_one ? cell.substr(0, mark) : cell;
}

/// The cells of one file.
class TableFile {
 public:
  TableFile(const fs::path& file, const DataConfig& config, const std::vector<std::string>& known,
            std::vector<std::string>& warnings)
      : file_(file),
        config_(config),
        warnings_(warnings),
        csv_(map_input(file)->bytes(), file, known) {
    if (csv_.has_title())
      warn(strf("line {} is the header, and what is above it is skipped", csv_.header().line));
  }

  /// Every named column that the config does not put to another use.
  std::vector<Column> input_columns() {
    std::set<std::size_t> others{csv_.column(config_.target)};
    for (const std::string& name : config_.ignore) others.insert(csv_.column(name));
    std::set<std::size_t> categorical;
    for (const std::string& name : config_.categorical) categorical.insert(csv_.column(name));
    const std::vector<std::string>& names = csv_.header().cells;
    std::vector<Column> columns;
    for (std::size_t place = 0; place < names.size(); ++place) {
      if (names[place].empty()) unnamed_.push_back(place);
      if (!names[place].empty() && !others.contains(place))
        columns.push_back({names[place], categorical.contains(place)});
    }
    if (columns.empty())
      csv_.refuse_line(csv_.header().line,
                       "has no column to learn from, besides the target and data.ignore");
    return columns;
  }

  void read(const DataDescription& description, Targets targets) {
    for (const Column& column : description.columns)
      cells_.push_back({column, csv_.column(column.name)});
    has_target_ = targets == Targets::kNeeded;
    if (has_target_) {
      const Column target{config_.target, description.targets.empty(), description.class_names};
      cells_.push_back({target, csv_.column(config_.target), /*is_target=*/true});
    }
    for (formats::CsvRow row; csv_.next(row);) read_row(row);
    if (cells_[0].values.empty())
      formats::refuse(
          file_, dropped_ > 0 ? "has no row without a missing value" : "has a header, but no rows");
    const formats::CsvReader::Marks marks = csv_.settle_marks();
    if (marks.has_decimal_commas) warn("its commas are read as decimal marks");
    for (ColumnCells& cells : cells_) {
      for (const std::size_t at : cells.ambiguous[marks.thousands])
        cells.values[at] = std::round(1000 * cells.values[at]);
    }
    if (dropped_ > 0) warn(strf("left out {} with a missing value", count_of(dropped_, "row")));
    if (filled_ > 0) {
      warn(strf("{}: {}", count_of(filled_, "missing value"),
                config_.missing == MissingValues::kMean ? "the column's mean stands for each"
                                                        : "their rows get no prediction"));
    }
  }

  /// Makes the texts of this file the categories and classes that there are.
  void define_categories(DataDescription& description) {
    for (std::size_t index = 0; ColumnCells& cells : cells_) {
      std::vector<std::string>& names = cells.column.categories;
      for (const auto& entry : cells.texts) names.push_back(entry.first);
      if (std::ranges::all_of(names, [](const auto& name) { return to_integer(name).has_value(); }))
        std::ranges::stable_sort(names, {}, to_integer);
      warn_of_slips(cells);
      (cells.is_target ? description.class_names : description.columns[index++].categories) = names;
    }
  }

  Dataset dataset() {
    std::vector<at::Tensor> columns;
    for (ColumnCells& cells : cells_) {
      if (cells.column.is_categorical) number_categories(cells);
      columns.push_back(at::tensor(std::exchange(cells.values, {}), at::kDouble));
    }
    if (!has_target_) return Dataset::from_tensors({{kInputs, at::stack(columns, 1)}}).with({});
    const at::Tensor targets =
        columns.back().to(cells_.back().column.is_categorical ? at::kLong : at::kDouble);
    columns.pop_back();
    return identified_dataset(at::stack(columns, 1), targets);
  }

 private:
  void warn(const std::string& text) {
    warnings_.push_back(strf("{}: {}", shown_path(file_), text));
  }

  [[noreturn]] void refuse_cell(const formats::CsvRow& row, const ColumnCells& cells,
                                std::string_view problem) const {
    csv_.refuse_line(row.line, strf("the column {} {}", in_quotes(cells.column.name), problem));
  }

  /// A slip in typing makes a category of its own.
  void warn_of_slips(const ColumnCells& cells) {
    const std::string column = in_quotes(cells.column.name);
    std::set<std::string> spellings;
    std::vector<std::string> twice;
    std::vector<std::string> lone;
    for (const auto& [text, found] : cells.texts) {
      if (!spellings.insert(to_lower(text)).second) twice.push_back(in_quotes(text));
      if (found.rows == 1) lone.push_back(strf("{} in line {}", in_quotes(text), found.first_line));
    }
    if (!twice.empty())
      warn(strf("the column {} has {} in more than one letter case, and each counts by itself",
                column, twice[0]));
    if (!lone.empty())
      warn(strf("the column {} has {} in only one row, such as {}", column,
                count_of(std::ssize(lone), "value"), lone[0]));
  }

  static bool is_missing(const formats::CsvRow& row, const ColumnCells& cells) {
    // Among the categories of an input, a word such as NA is just one more.
    const std::string& cell = row.cells[cells.place];
    return cells.column.is_categorical && !cells.is_target ? cell.empty()
                                                           : formats::is_missing_value(cell);
  }

  void read_row(const formats::CsvRow& row) {
    std::erase_if(unnamed_, [&](std::size_t place) {
      if (!row.cells[place].empty())
        warn(strf("column {} has no name, and is left out", place + 1));
      return !row.cells[place].empty();
    });
    for (const ColumnCells& cells : cells_) {
      if (!is_missing(row, cells)) continue;
      if (config_.missing == MissingValues::kRefuse) {
        refuse_cell(row, cells,
                    has_target_
                        ? "has a missing value; fill it in, or set data.missing to drop or mean"
                        : "has a missing value; fill it in, or add data.missing=mean");
      }
      if (!has_target_ || (config_.missing == MissingValues::kMean && !cells.is_target)) continue;
      ++dropped_;
      return;
    }
    for (ColumnCells& cells : cells_) cells.values.push_back(value_in(row, cells));
  }

  double value_in(const formats::CsvRow& row, ColumnCells& cells) {
    if (is_missing(row, cells)) {
      ++filled_;
      return std::nan("");
    }
    const std::string& cell = row.cells[cells.place];
    if (cells.column.is_categorical) {
      const std::string text = without_zero_fraction(cell);
      const auto [entry, is_new] = cells.texts.try_emplace(text, cells.texts.size(), row.line);
      if (is_new && cells.is_target && text.find_first_of(".,") != std::string::npos &&
          std::ranges::count(config_.categorical, config_.target) == 0 &&
          csv_.number(row, cells.place)) {
        refuse_cell(row, cells,
                    strf("has {}, which is no class; to predict numbers, set loss.name to mse, "
                         "or else list the column in data.categorical",
                         in_quotes(cell)));
      }
      ++entry->second.rows;
      return static_cast<double>(entry->second.number);
    }
    if (const auto number = csv_.number(row, cells.place)) {
      if (number->is_ambiguous)
        cells.ambiguous[number->decimal_mark].push_back(cells.values.size());
      return number->value;
    }
    const char* mend = "list it in data.categorical, or in data.ignore";
    if (cells.is_target) mend = "for classes, set loss.name to cross_entropy";
    if (!cells.values.empty() || !has_target_) mend = "write a plain number there";
    if (formats::looks_like_a_number(cell)) {
      refuse_cell(row, cells,
                  strf("has {}, whose marks do not stand between thousands; write the number "
                       "without a thousands mark, or if it is none, list the column in "
                       "data.categorical or data.ignore",
                       in_quotes(cell)));
    }
    refuse_cell(row, cells,
                strf("has the text {}, which is not a number; {}", in_quotes(cell), mend));
  }

  void number_categories(ColumnCells& cells) {
    std::map<std::string, double> known;
    for (const std::string& name : cells.column.categories) known.emplace(name, known.size());
    std::vector<double> numbers(cells.texts.size(), -1);
    std::vector<std::string> unknown;
    for (const auto& [text, found] : cells.texts) {
      if (known.contains(text)) {
        numbers[found.number] = known[text];
      } else if (cells.is_target) {
        csv_.refuse_line(found.first_line,
                         strf("has the class {}, which the training data lacks", in_quotes(text)));
      } else {
        unknown.push_back(text);
      }
    }
    if (!unknown.empty()) {
      warn(
          strf("the column {} has {} that the training data lacks, such as {}; such rows count as "
               "in no category",
               in_quotes(cells.column.name), count_of(std::ssize(unknown), "value"),
               in_quotes(unknown[0])));
    }
    for (double& value : cells.values) {
      if (!std::isnan(value)) value = numbers[static_cast<std::size_t>(value)];
    }
  }

  fs::path file_;
  const DataConfig& config_;
  std::vector<std::string>& warnings_;
  formats::CsvReader csv_;
  std::vector<ColumnCells> cells_;
  std::vector<std::size_t> unnamed_;
  bool has_target_ = false;
  std::int64_t dropped_ = 0;
  std::int64_t filled_ = 0;
};

}  // namespace

Samples read_table(const fs::path& file, const DataConfig& config,
                   const DataDescription& description, Targets targets) {
  std::vector<std::string> known;
  std::ranges::transform(description.columns, std::back_inserter(known), &Column::name);
  std::vector<std::string> warnings;
  TableFile table(file, config, known, warnings);
  table.read(description, targets);
  return {table.dataset(), {}, warnings};
}

TaskData read_table_parts(const DataConfig& config, bool has_classes) {
  std::vector<std::string> warnings;
  const PartPaths paths = find_part_files(config, {".csv", ".tsv"}, warnings);
  TableFile table(paths.train, config, {config.target}, warnings);
  DataDescription description{.input_type = "float64", .columns = table.input_columns()};
  description.sample_shape = {std::ssize(description.columns)};
  if (!has_classes) description.targets = {{config.target}};
  table.read(description, Targets::kNeeded);
  table.define_categories(description);
  description.outputs = has_classes ? std::ssize(description.class_names) : 1;

  TaskData data{.train = table.dataset(), .description = description, .warnings = warnings};
  if (has_classes && description.outputs > std::max<std::int64_t>(data.train.size() / 5, 20)) {
    data.warnings.push_back(
        strf("the column {} has {} classes in {}; to predict numbers, set loss.name to mse",
             in_quotes(config.target), description.outputs, count_of(data.train.size(), "row")));
  }
  for (const auto& [file, part] :
       {std::pair(paths.validation, &data.validation), {paths.test, &data.test}}) {
    if (!file) continue;
    const Samples samples = read_table(*file, config, description, Targets::kNeeded);
    *part = samples.data;
    std::ranges::copy(samples.warnings, std::back_inserter(data.warnings));
  }
  return data;
}

}  // namespace dtrain::detail
