#include "launcher/output/line_merger.h"

#include <algorithm>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

constexpr auto kNone = std::string_view::npos;
constexpr int kTicksToSettle = 10;

constexpr std::string_view kEraseBelow = "\x1b[J";
constexpr std::string_view kPlainStyle = "\x1b[0m";
// Without wrapping, a row takes one line however wide it is. The hidden cursor also tells a merger
// that reads this output, as a host's launcher does, that these rows are a drawing.
constexpr std::string_view kBeginDrawing = "\x1b[?25l\x1b[?7l";
constexpr std::string_view kEndDrawing = "\x1b[?7h\x1b[?25h";

}  // namespace

LineMerger::Source LineMerger::open(std::string label) {
  streams_[next_source_].label = std::move(label);
  return next_source_++;
}

LineMerger::Source LineMerger::open_confined(std::string label) {
  const Source source = open(std::move(label));
  streams_.at(source).canvas.emplace();
  return source;
}

void LineMerger::append(Source source, std::string_view bytes) {
  std::optional<Canvas>& canvas = streams_.at(source).canvas;
  if (!canvas) return append_plain(source, bytes);
  canvas->write(bytes);
  if (canvas->has_lines()) {
    // A bar that has ended comes before a later line, such as that of its rank's other stream.
    for (auto& [other, stream] : streams_) {
      if (other == source || !stream.canvas) continue;
      stream.canvas->release();
      append_from_canvas(other, *stream.canvas);
    }
  }
  append_from_canvas(source, *canvas);
}

void LineMerger::append_from_canvas(Source source, Canvas& canvas) {
  const auto [retracts, text] = canvas.take();
  if (retracts) {
    if (is_showing(source)) {
      clear_the_way();
      showing_.reset();
      erased_.reset();
    }
    streams_.at(source).line.clear();
  }
  append_plain(source, text);
}

void LineMerger::append_plain(Source source, std::string_view bytes) {
  std::string& line = streams_.at(source).line;
  while (!bytes.empty()) {
    const std::size_t room = kMaxLineBytes - line.size();
    const std::size_t newline = bytes.substr(0, room + 1).find('\n');
    if (newline != kNone) {
      finish_line(source, bytes.substr(0, newline + 1));
      bytes.remove_prefix(newline + 1);
    } else if (bytes.size() > room) {
      finish_line(source, std::string(bytes.substr(0, room)).append(kSplitMark) + '\n');
      bytes.remove_prefix(room);
    } else {
      line.append(std::exchange(bytes, {}));
    }
  }
  if (erased_) reveal(*std::exchange(erased_, std::nullopt));
}

std::string_view LineMerger::held(Source source) const {
  return std::string_view(streams_.at(source).line).substr(is_showing(source) ? shown_ : 0);
}

void LineMerger::reveal(Source source) {
  const std::string& line = streams_.at(source).line;
  // What a final \r means depends on the next byte: a new label is due unless that is \n.
  const bool undecided = is_terminal() && line.ends_with('\r');
  put(source, line.size() - (undecided ? 1 : 0));
  erased_.reset();
}

void LineMerger::reveal_overwritten(Source source) {
  const std::string_view line = streams_.at(source).line;
  const std::size_t last_return = line.substr(0, line.size() - 1).rfind('\r');
  if (last_return != kNone) put(source, last_return + 1);
}

void LineMerger::close(Source source) {
  auto& [label, line, canvas] = streams_.at(source);
  if (canvas) {
    canvas->close();
    append_from_canvas(source, *canvas);
    is_drawing_due_ = is_drawing_due_ || !drawn_.empty();
  }
  if (is_terminal() && !line.empty()) {
    append_plain(source, "\n");
  } else {
    put(source, line.size());
  }
  streams_.erase(source);
}

bool LineMerger::needs_ticks() const {
  return !drawn_.empty() || std::ranges::any_of(streams_, [](const auto& entry) {
    return entry.second.canvas && entry.second.canvas->holds_rows();
  });
}

void LineMerger::tick() {
  ticks_ = (ticks_ + 1) % kTicksToSettle;
  for (auto& [source, stream] : streams_) {
    if (ticks_ != 0 || !stream.canvas) continue;
    stream.canvas->settle();
    append_from_canvas(source, *stream.canvas);
  }
  is_drawing_due_ = drawings() != drawn_;
}

std::string LineMerger::take() {
  if (std::exchange(is_drawing_due_, false) || (!drawn_.empty() && !output_.empty())) {
    if (!drawn_.empty()) output_.insert(0, kEraseBelow);
    draw();
  }
  return std::exchange(output_, {});
}

// Each row begins with a newline. They must fit on the screen for the cursor to find its way back.
std::string LineMerger::drawings() const {
  std::vector<std::string> rows;
  for (const auto& [source, stream] : streams_) {
    if (!stream.canvas) continue;
    for (const std::string_view row : stream.canvas->drawing())
      rows.push_back(strf("{}{}{}", stream.label, row, contains(row, "\x1b") ? kPlainStyle : ""));
  }
  const int height = terminal_.rows > 0 ? terminal_.rows : TerminalSize{}.rows;
  if (const auto room = static_cast<std::size_t>(std::max(height - 1, 1)); rows.size() > room) {
    rows[room - 1] = strf("dtrain: {} more rows do not fit", rows.size() - room + 1);
    rows.resize(room);
  }
  return rows.empty() ? "" : "\n\r" + join(rows, "\n\r");
}

void LineMerger::draw() {
  drawn_ = drawings();
  if (drawn_.empty()) return;
  clear_the_way();
  showing_.reset();
  output_ += strf("{}{}\x1b[{}A{}{}", kBeginDrawing, drawn_, std::ranges::count(drawn_, '\n'),
                  kEraseLine, kEndDrawing);
  if (erased_) reveal(*std::exchange(erased_, std::nullopt));
}

void LineMerger::finish_line(Source source, std::string_view rest) {
  std::string& line = streams_.at(source).line;
  line += rest;
  put(source, line.size());
  line.clear();
  showing_.reset();
}

// Puts out the source's line up to `end`, and forgets the part of it that need never be redrawn.
void LineMerger::put(Source source, std::size_t end) {
  auto& [label, line, canvas] = streams_.at(source);
  if (end <= (is_showing(source) ? shown_ : 0)) return;
  if (!is_showing(source)) {
    clear_the_way();
    showing_ = source;
    shown_ = 0;
    output_ += label;
  }
  std::size_t settled = 0;
  while (shown_ < end) {
    const std::size_t cut = std::string_view(line).substr(0, end).find('\r', shown_);
    const std::size_t piece_end = cut == kNone ? end : cut + 1;
    output_.append(line, shown_, piece_end - shown_);
    shown_ = piece_end;
    if (cut == kNone || line[piece_end] == '\n' || line[piece_end] == '\r') continue;
    settled = piece_end;
    if (is_terminal()) output_ += label;
  }
  // A pipe keeps the \r, as the sign that another source's line needs no newline before it.
  if (!is_terminal() && settled > 0) --settled;
  line.erase(0, settled);
  shown_ -= settled;
}

void LineMerger::clear_the_way() {
  if (!showing_) return;
  const auto stream = streams_.find(*showing_);
  if (stream == streams_.end()) {
    output_ += '\n';
    return;
  }
  auto& [label, line, canvas] = stream->second;
  const std::string_view shown = std::string_view(line).substr(0, shown_);
  // A line that has wrapped cannot be erased.
  if (is_terminal() &&
      std::cmp_less_equal(visible_width(label) + visible_width(shown), terminal_.columns)) {
    output_ += kEraseLine;
    erased_ = showing_;
    return;
  }
  if (!shown.ends_with('\r')) output_ += '\n';
  line.erase(0, shown_);
}

}  // namespace dtrain::launch
