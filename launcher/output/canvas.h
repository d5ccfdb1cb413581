#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace dtrain::launch {

/// A terminal of its own for a source that shares the real one. It does no I/O.
///
/// Ordinary text passes through at once. Rows that the source may come back to, such as progress
/// bars, stay here as a drawing, and pass as lines once the source has left them. Sequences that
/// move between rows or erase act only on these rows, and those that act on the whole screen are
/// dropped.
class Canvas {
 public:
  struct Output {
    bool retracts = false;  ///< The unfinished line that was passed earlier is no longer valid.
    std::string text;       ///< It moves the cursor only along a line, or by a newline.
  };

  void write(std::string_view bytes);

  /// Passes the rows above the cursor, unless the source is known to come back to its rows.
  void release();

  /// Passes the rows above those that the cursor has been in since the previous call.
  void settle();

  /// Passes all that is left.
  void close();

  /// What has passed since the last call.
  Output take();
  bool has_lines() const { return !output_.text.empty(); }

  /// The rows that have not passed and are not blank, from the top.
  std::vector<std::string_view> drawing() const;
  bool holds_rows() const { return rows_.size() > 1 || !is_ordinary(); }

 private:
  bool comes_back() const { return has_climbed_ || is_cursor_hidden_; }
  bool is_ordinary() const { return !is_bar_ && !comes_back(); }

  void read_sequence(char byte);
  void obey_escape(const std::string& sequence);
  void obey_control(const std::string& sequence);
  void set_mode(const std::string& sequence);
  void print(std::string_view text);
  void carriage_return();
  void newline();
  void move_up(std::size_t count);
  void move_down(std::size_t count);
  void erase_row();
  void retract();
  void drop_leftovers();
  void pass_rows(std::size_t count);

  std::deque<std::string> rows_{""};
  std::size_t row_ = 0;      // the cursor's
  std::size_t highest_ = 0;  // the first row that the cursor has been in since `settle`
  std::size_t passed_ = 0;   // bytes of the first row
  std::string sequence_;     // an escape sequence that has not ended yet
  std::string style_;        // colours for the text that will replace the row
  Output output_;

  enum class Column { kAfterText, kNewRow, kReturned };
  Column column_ = Column::kNewRow;
  bool is_bar_ = false;      // the cursor's row was written after a carriage return
  bool is_row_cut_ = false;  // the first row is the rest of one that was too long to keep
  bool has_climbed_ = false;
  bool has_climbed_lately_ = false;  // since `settle`
  bool last_move_was_down_ = false;
  bool has_written_row_ = false;  // since the cursor came down to it
  bool has_ended_bar_ = false;    // the cursor came down from a bar
  bool is_cursor_hidden_ = false;
  bool is_editing_ = false;  // a line editor, such as a debugger's, is reading
};

}  // namespace dtrain::launch
