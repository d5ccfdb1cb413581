#include "dtrain/formats/csv.h"

#include <algorithm>
#include <array>

#include <boost/locale/utf.hpp>
#include <boost/spirit/home/x3.hpp>

#include "dtrain/encoding.h"
#include "dtrain/error.h"
#include "dtrain/formats/array.h"
#include "dtrain/text.h"

namespace dtrain::formats {
namespace {

namespace x3 = boost::spirit::x3;

/// RFC 4180's field. A quote that does not begin the cell is ordinary text, as in `5" disk`.
bool parse_cell(const char*& next, const char* end, char separator, std::string& cell) {
  const auto byte = x3::standard::char_;
  const auto boundary = x3::lit(separator) | '\n' | x3::eoi;
  const auto blanks = x3::omit[*x3::lit(' ')];
  if (const char* ahead = next; x3::parse(ahead, end, blanks >> '"')) {
    next = ahead;
    return x3::parse(next, end, *((byte - '"') | ('"' >> byte('"'))), cell) &&
           x3::parse(next, end, '"' >> blanks >> &boundary);
  }
  return x3::parse(next, end, *(byte - boundary), cell);
}

std::int64_t count_filled(const CsvRow& row) {
  return std::ssize(row.cells) - std::ranges::count(row.cells, "");
}

}  // namespace

CsvReader::CsvReader(std::string_view bytes, fs::path file, const std::vector<std::string>& known)
    : file_(std::move(file)), text_(plain_text(bytes)) {
  if (bytes.starts_with("PK\3\4") || bytes.starts_with("\xD0\xCF\x11\xE0"))
    refuse(file_, "is a workbook or an archive; save the sheet as CSV UTF-8");
  namespace utf = boost::locale::utf;
  for (auto next = text_.begin(); next != text_.end();) {
    const auto start = next;
    // UTF-16 without a byte-order mark shows by its zero bytes.
    if (*next == 0 || !utf::is_valid_codepoint(utf::utf_traits<char>::decode(next, text_.end())))
      refuse_line(1 + std::count(text_.begin(), start, '\n'),
                  "is not UTF-8; save the file as CSV UTF-8");
  }
  // Excel reads and writes this line.
  const bool names_separator = text_.starts_with("sep=") && text_.find('\n') == 5;
  find_header(names_separator ? Cursor{6, 2} : Cursor{},
              names_separator ? std::string_view(text_).substr(4, 1) : ",;\t|", known);
}

void CsvReader::refuse_line(std::int64_t line, std::string_view problem) const {
  throw InputError(strf("{}:{}: {}", printable(file_.native()), line, problem));
}

/// Returns false for a row with a stray quote, and then goes on at the next line.
bool CsvReader::read_row(Cursor& cursor, char separator, CsvRow& row) const {
  const char* const first = text_.data() + cursor.offset;
  const char* const end = text_.data() + text_.size();
  const char* next = first;
  row.line = cursor.line;
  row.cells.clear();
  bool is_well_formed = true;
  for (bool has_more = true; has_more;) {
    std::string cell;
    is_well_formed = parse_cell(next, end, separator, cell);
    row.cells.emplace_back(trim(cell));
    has_more = is_well_formed && next != end && *next == separator;
    if (next != end) ++next;
  }
  if (!is_well_formed) next = std::find(first, end, '\n');
  if (!is_well_formed && next != end) ++next;
  cursor = {static_cast<std::size_t>(next - text_.data()),
            cursor.line + std::count(first, next, '\n')};
  return is_well_formed;
}

void CsvReader::find_header(Cursor start, std::string_view separators,
                            const std::vector<std::string>& known) {
  constexpr int kMostRowsAbove = 50;
  const auto is_known = [&](const std::string& cell) {
    return std::ranges::count(known, to_lower(cell), to_lower) > 0;
  };
  // Without a known name the fullest row stands as the header, for `column` to say what it has.
  std::pair<bool, std::int64_t> best{false, 0};
  for (const char separator : separators) {
    Cursor cursor = start;
    CsvRow row;
    for (int above = 0; above < kMostRowsAbove && cursor.offset < text_.size();) {
      const bool is_well_formed = read_row(cursor, separator, row);
      const std::int64_t filled = count_filled(row);
      if (is_well_formed && filled == 0) continue;
      // Among rows without a known name, a cell less does not count: an index column has no name.
      const bool has_name = std::ranges::any_of(row.cells, is_known);
      const std::pair score(has_name, has_name || best.second < 2 ? filled : filled - 1);
      if (is_well_formed && score > best) {
        best = {has_name, filled};
        std::tie(header_, cursor_, separator_, has_title_) =
            std::tuple(row, cursor, separator, above > 0);
      }
      ++above;
    }
  }
  if (header_.cells.empty()) refuse(file_, "is empty; it needs a header and a row for each sample");
}

std::size_t CsvReader::column(const std::string& name) const {
  const std::vector<std::string>& names = header_.cells;
  const bool is_exact = std::ranges::count(names, name) > 0;
  const auto matches = [&](const std::string& cell) {
    return is_exact ? cell == name : to_lower(cell) == to_lower(trim(name));
  };
  const auto count = std::ranges::count_if(names, matches);
  if (count > 1)
    refuse_line(header_.line, strf("has the column {} twice; rename one", in_quotes(name)));
  if (count == 1) return std::ranges::find_if(names, matches) - names.begin();
  refuse_line(header_.line,
              strf("has no column {}; the nearest is {}, of {}", in_quotes(name),
                   in_quotes(nearest(name, names)), printable(head_of(join(names, ", "), 300))));
}

bool CsvReader::next(CsvRow& row) {
  do {
    if (cursor_.offset == text_.size()) return false;
    if (!read_row(cursor_, separator_, row))
      refuse_line(row.line,
                  "has a quote that does not close its cell; within quotes, write it twice");
  } while (count_filled(row) == 0);
  const std::size_t width = header_.cells.size();
  while (row.cells.size() > width && row.cells.back().empty()) row.cells.pop_back();
  while (row.cells.size() < width && header_.cells[row.cells.size()].empty())
    row.cells.emplace_back();
  if (row.cells.size() != width) {
    refuse_line(row.line, strf("has {}, but the header in line {} has {}; mend or remove the row",
                               count_of(std::ssize(row.cells), "cell"), header_.line, width));
  }
  return true;
}

std::optional<WrittenNumber> CsvReader::number(const CsvRow& row, std::size_t column) {
  const std::string& cell = row.cells[column];
  const std::optional<WrittenNumber> number = read_number(cell);
  if (!number) return std::nullopt;
  const auto note = [&](char mark, std::optional<Example> Uses::* use) {
    std::optional<Example>& first = (mark == ',' ? comma_ : point_).*use;
    if (mark != 0 && !first) first = {row.line, cell};
  };
  note(number->decimal_mark, number->is_ambiguous ? &Uses::either : &Uses::decimals);
  note(number->thousands_mark, &Uses::thousands);
  return number;
}

CsvReader::Marks CsvReader::settle_marks() const {
  constexpr std::string_view kMend =
      "save the numbers with a decimal point, and no mark between thousands";
  const auto refuse_both = [&](const std::optional<Example>& one, std::string_view as_one,
                               const std::optional<Example>& other, std::string_view as_other) {
    if (!one || !other) return;
    refuse_line(one->line,
                strf("has {} with {}, and line {} has {} with {}; {}", in_quotes(one->cell), as_one,
                     other->line, in_quotes(other->cell), as_other, kMend));
  };
  refuse_both(comma_.thousands, "a comma between thousands", comma_.decimals, "a decimal comma");
  refuse_both(point_.thousands, "a point between thousands", point_.decimals, "a decimal point");
  refuse_both(comma_.thousands, "a comma between thousands", point_.thousands, "a point there");
  if (comma_.thousands) return {.thousands = ','};
  if (point_.thousands) return {.has_decimal_commas = true, .thousands = '.'};
  refuse_both(comma_.decimals ? comma_.decimals : comma_.either, "a comma",
              point_.decimals ? point_.decimals : point_.either, "a point");
  if (comma_.either && !comma_.decimals) {
    refuse_line(comma_.either->line, strf("has {}, whose comma may mark decimals or thousands; {}",
                                          in_quotes(comma_.either->cell), kMend));
  }
  return {.has_decimal_commas = comma_.decimals.has_value()};
}

bool is_missing_value(std::string_view cell) {
  constexpr std::array kWords{"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"};
  return cell.size() <= 4 && std::ranges::count(kWords, to_lower(cell)) > 0;
}

bool is_formula(std::string_view text) {
  return text.size() > 1 && text.find_first_of("=+-@\t\r") == 0 &&
         (contains(text, ",") || contains(text, " ") || !read_number(text));
}

std::string csv_cell(std::string_view text) {
  const std::string cell = (is_formula(text) ? "'" : "") + std::string(text);
  const bool needs_quotes = cell.empty() || cell.find_first_of("\",;\t\r\n") != std::string::npos;
  return needs_quotes ? '"' + replace_all(cell, "\"", "\"\"") + '"' : cell;
}

}  // namespace dtrain::formats
