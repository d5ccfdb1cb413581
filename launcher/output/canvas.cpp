#include "launcher/output/canvas.h"

#include <algorithm>

#include "dtrain/terminal.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

constexpr char kEscape = '\x1b';
constexpr std::size_t kMostRows = 200;
constexpr std::size_t kLongestRow = 16 << 10;
constexpr std::size_t kLongestSequence = 256;

bool is_blank(std::string_view row) { return trim(without_escapes(row)).empty(); }

bool ends_text(char byte) { return byte == kEscape || (byte >= '\n' && byte <= '\r'); }

}  // namespace

void Canvas::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const char byte = bytes.front();
    std::size_t size = 1;
    if (byte == kEscape) {
      sequence_ = kEscape;
    } else if (!sequence_.empty() && byte >= ' ' && byte <= '~') {
      read_sequence(byte);
    } else if (!sequence_.empty()) {
      sequence_.clear();
      continue;
    } else if (byte == '\r') {
      carriage_return();
    } else if (ends_text(byte)) {
      newline();
    } else {
      size = static_cast<std::size_t>(std::ranges::find_if(bytes, ends_text) - bytes.begin());
      print(bytes.substr(0, size));
    }
    bytes.remove_prefix(size);
  }
}

void Canvas::read_sequence(char byte) {
  sequence_ += byte;
  if (sequence_.size() > kLongestSequence) return sequence_.clear();
  if (sequence_[1] != '[') {
    if (byte >= '0') obey_escape(std::exchange(sequence_, {}));
  } else if (sequence_.size() > 2 && byte >= '@') {
    obey_control(std::exchange(sequence_, {}));
  }
}

void Canvas::obey_escape(const std::string& sequence) {
  const char command = sequence[1];
  if (command == 'M') move_up(1);
  if (command == 'D' || command == 'E') newline();
  // These choose a character set or the keypad's mode, or enclose a string such as a link's
  // address.
  if (contains("()=>]P_\\", {&command, 1})) print(sequence);
}

void Canvas::obey_control(const std::string& sequence) {
  const std::int64_t number =
      to_integer(std::string_view(sequence).substr(2, sequence.size() - 3)).value_or(0);
  const auto count = static_cast<std::size_t>(std::clamp<std::int64_t>(number, 1, kMostRows));
  switch (sequence.back()) {
    case 'A':
    case 'F':
      return move_up(count);
    case 'B':
    case 'E':
      return move_down(count);
    case 'H':
    case 'f':
      return move_up(row_);
    case 'G':
      return count == 1 ? carriage_return() : print(sequence);
    case 'J':
      if (number != 1) rows_.resize(row_ + 1);
      for (std::size_t above = 0; number != 0 && above < row_; ++above) rows_[above].clear();
      if (number != 0 || column_ != Column::kAfterText) erase_row();
      return;
    case 'K':
      return number != 0 || column_ != Column::kAfterText ? erase_row() : print(sequence);
    case 'm':
      if (column_ == Column::kAfterText || style_.size() > kLongestRow) return print(sequence);
      style_ += sequence;
      return;
    case 'h':
    case 'l':
      return set_mode(sequence);
    default:
      // These stay within the line, or ask the terminal a question.
      if (contains("@CDPXcn", {&sequence.back(), 1})) print(sequence);
  }
}

void Canvas::set_mode(const std::string& sequence) {
  const std::string mode = sequence.substr(2, sequence.size() - 3);
  const bool is_on = sequence.back() == 'h';
  if (mode == "?25") {
    // Programs hide the cursor for as long as they draw.
    is_cursor_hidden_ = !is_on;
    if (is_on) has_climbed_ = false;
  } else if (mode == "?2004" || mode == "?1") {
    // Line editors turn these on, bracketed paste and the arrow keys' codes, while they read.
    if (mode == "?2004") is_editing_ = is_on;
    print(sequence);
  }
}

void Canvas::print(std::string_view text) {
  if (column_ != Column::kAfterText) {
    const bool is_bar = column_ == Column::kReturned;
    erase_row();
    is_bar_ = is_bar;
    rows_[row_] = std::exchange(style_, {});
    column_ = Column::kAfterText;
  }
  rows_[row_] += text;
  has_written_row_ = true;
  const bool is_too_long = rows_[row_].size() > kLongestRow;
  if (is_too_long) is_bar_ = has_climbed_ = is_cursor_hidden_ = false;
  if (is_ordinary()) pass_rows(row_);
  if (!is_too_long) return;
  output_.text.append(rows_[0], std::exchange(passed_, 0));
  rows_[0].clear();
  is_row_cut_ = true;
}

void Canvas::carriage_return() {
  // An editor needs the real cursor on its line, and goes over that line without replacing it.
  if (is_editing_ && is_ordinary()) return print("\r");
  column_ = Column::kReturned;
}

void Canvas::newline() {
  rows_[row_] += std::exchange(style_, {});
  // A blank line waits, because it may be the way down to a bar.
  const bool is_finished = is_ordinary() && (is_row_cut_ || passed_ > 0 || !rows_[row_].empty());
  move_down(1);
  if (is_finished) pass_rows(row_);
}

void Canvas::move_up(std::size_t count) {
  row_ -= std::min(count, row_);
  highest_ = std::min(highest_, row_);
  has_climbed_ = has_climbed_lately_ = true;
  last_move_was_down_ = has_ended_bar_ = is_bar_ = false;
  column_ = Column::kNewRow;
}

void Canvas::move_down(std::size_t count) {
  row_ += count;
  rows_.resize(std::max(rows_.size(), row_ + 1));
  if (rows_.size() > kMostRows) pass_rows(rows_.size() - kMostRows);
  last_move_was_down_ = true;
  has_ended_bar_ = is_bar_;
  is_bar_ = has_written_row_ = false;
  column_ = Column::kNewRow;
}

void Canvas::erase_row() {
  if (row_ == 0) retract();
  rows_[row_].clear();
  is_bar_ = false;
  column_ = Column::kNewRow;
}

void Canvas::retract() {
  if (std::exchange(passed_, 0) > 0) output_.retracts = true;
}

void Canvas::pass_rows(std::size_t count) {
  for (std::size_t done = 0; done < count; ++done) {
    output_.text.append(rows_.front(), std::exchange(passed_, 0)) += '\n';
    rows_.pop_front();
    is_row_cut_ = false;
  }
  row_ -= count;
  highest_ -= std::min(highest_, count);
}

// tqdm writes a bar's last state at the top, and leaves an earlier one behind further down.
void Canvas::drop_leftovers() {
  if (!last_move_was_down_) return;
  rows_.resize(row_ + 1);
  if (!has_written_row_) rows_[row_].clear();
}

void Canvas::release() {
  // Nested bars are over when the outer one has ended its line with nothing left below.
  const auto cursor = rows_.begin() + static_cast<std::ptrdiff_t>(row_);
  if (has_ended_bar_ && std::all_of(cursor, rows_.end(), is_blank)) has_climbed_ = false;
  if (!comes_back()) pass_rows(row_);
}

void Canvas::settle() {
  const bool is_at_rest = !std::exchange(has_climbed_lately_, false);
  // With its cursor hidden, a program rests below its drawing for as long as it likes.
  if (is_at_rest && is_cursor_hidden_) return;
  if (is_at_rest && highest_ == row_) drop_leftovers();
  pass_rows(highest_);
  highest_ = row_;
  while (rows_.size() > row_ + 1 && is_blank(rows_.back())) rows_.pop_back();
  if (is_at_rest && rows_.size() == 1) has_climbed_ = false;
}

void Canvas::close() {
  drop_leftovers();
  pass_rows(row_);
  for (const std::string& row : rows_) {
    if (passed_ > 0 || !is_blank(row))
      output_.text.append(row, std::exchange(passed_, 0)) += style_ + '\n';
  }
  rows_ = {""};
}

Canvas::Output Canvas::take() {
  if (row_ == 0 && is_ordinary() && (passed_ > 0 || column_ == Column::kAfterText)) {
    output_.text.append(rows_[0], std::exchange(passed_, rows_[0].size()));
  } else {
    retract();
  }
  return std::exchange(output_, {});
}

std::vector<std::string_view> Canvas::drawing() const {
  std::vector<std::string_view> rows;
  for (std::size_t row = passed_ > 0 ? 1 : 0; row < rows_.size(); ++row) {
    if (!is_blank(rows_[row])) rows.emplace_back(rows_[row]);
  }
  return rows;
}

}  // namespace dtrain::launch
