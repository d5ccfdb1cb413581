#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "dtrain/terminal.h"
#include "launcher/output/canvas.h"

namespace dtrain::launch {

/// Merges byte streams into one without mixing their lines. It does no I/O.
///
/// An unfinished line is held until it ends, unless it is revealed, as a prompt or a progress bar
/// must be. If another source then has a line, a terminal gets the unfinished one erased and drawn
/// again below; a pipe gets it broken off.
///
/// On a terminal, what confined sources draw, such as progress bars, is shown below the cursor's
/// line. The cursor never goes above that line, so nothing that is finished can be erased.
class LineMerger {
 public:
  using Source = int;

  /// Longer lines are split, so that a source without newlines cannot use up memory.
  static constexpr std::size_t kMaxLineBytes = 1 << 20;
  static constexpr std::string_view kSplitMark = " [dtrain: line continues]";

  static constexpr std::chrono::milliseconds kTick{50};

  /// A size makes the output a terminal's.
  void set_terminal(TerminalSize size) { terminal_ = size; }

  /// `label` goes before each of the source's lines.
  Source open(std::string label);

  /// The same for a source that shares a terminal. Its cursor moves only within its own Canvas.
  Source open_confined(std::string label);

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

  /// Whether a confined source has rows that may still change, so that `tick` is due every kTick.
  bool needs_ticks() const;

  /// Brings the drawings up to date, and now and then makes lines of rows that their source has
  /// left.
  void tick();

  /// The output since the last call.
  std::string take();

 private:
  struct Stream {
    std::string label;
    std::string line;
    std::optional<Canvas> canvas;
  };

  bool is_terminal() const { return terminal_.columns > 0; }
  void append_plain(Source source, std::string_view bytes);
  void append_from_canvas(Source source, Canvas& canvas);
  std::string drawings() const;
  void draw();
  void put(Source source, std::size_t end);
  void finish_line(Source source, std::string_view rest);
  void clear_the_way();

  std::map<Source, Stream> streams_;
  Source next_source_ = 0;
  std::string output_;
  std::optional<Source> showing_;  // stays set after a close, while the line lacks its newline
  std::size_t shown_ = 0;          // bytes of that source's line
  std::optional<Source> erased_;   // to be drawn again
  TerminalSize terminal_{.columns = 0};
  std::string drawn_;  // the rows that are below the cursor's line
  bool is_drawing_due_ = false;
  int ticks_ = 0;
};

}  // namespace dtrain::launch
