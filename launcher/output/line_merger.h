#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace dtrain::launch {

/// Merges byte streams into one without mixing their lines. It does no I/O.
///
/// An unfinished line is held until it ends, unless it is revealed, as a prompt or a progress bar
/// must be. If another source then has a line, a terminal gets the unfinished one erased and drawn
/// again below; a pipe gets it broken off.
class LineMerger {
 public:
  using Source = int;

  /// Longer lines are split, so that a source without newlines cannot use up memory.
  static constexpr std::size_t kMaxLineBytes = 1 << 20;
  static constexpr std::string_view kSplitMark = " [dtrain: line continues]";

  /// A width makes the output a terminal's.
  void set_terminal_width(int columns) { columns_ = columns; }

  /// `label` goes before each of the source's lines.
  Source open(std::string label);

  void append(Source source, std::string_view bytes);

  /// The part of the source's unfinished line that has not been put out.
  std::string_view held(Source source) const;

  /// Puts out the unfinished line.
  void reveal(Source source);

  /// Puts out the unfinished line up to its last carriage return: a progress bar's earlier states.
  void reveal_overwritten(Source source);

  /// Whether the output ends in the source's unfinished line.
  bool is_showing(Source source) const { return showing_ == source; }

  /// Puts out what is left. A last line without a newline gets one only if more output follows.
  void close(Source source);

  /// The output since the last call.
  std::string take() { return std::exchange(output_, {}); }

 private:
  struct Stream {
    std::string label;
    std::string line;
  };

  bool is_terminal() const { return columns_ > 0; }
  void put(Source source, std::size_t end);
  void finish_line(Source source, std::string_view rest);
  void clear_the_way();

  std::map<Source, Stream> streams_;
  Source next_source_ = 0;
  std::string output_;
  std::optional<Source> showing_;  // stays set after a close, while the line lacks its newline
  std::size_t shown_ = 0;          // bytes of that source's line
  std::optional<Source> erased_;   // to be drawn again
  int columns_ = 0;
};

}  // namespace dtrain::launch
