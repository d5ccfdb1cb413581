#include "launcher/output/line_merger.h"

#include <algorithm>

#include "dtrain/terminal.h"

namespace dtrain::launch {
namespace {

constexpr auto kNone = std::string_view::npos;

bool is_utf8_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

std::size_t visible_width(std::string_view text) {
  const std::string plain = without_escapes(text);
  return plain.size() -
         static_cast<std::size_t>(std::ranges::count_if(plain, is_utf8_continuation)) -
         static_cast<std::size_t>(std::ranges::count(plain, '\r'));
}

}  // namespace

LineMerger::Source LineMerger::open(std::string label) {
  streams_[next_source_].label = std::move(label);
  return next_source_++;
}

void LineMerger::append(Source source, std::string_view bytes) {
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
  const std::string& line = streams_.at(source).line;
  if (is_terminal() && !line.empty()) {
    append(source, "\n");
  } else {
    put(source, line.size());
  }
  streams_.erase(source);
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
  auto& [label, line] = streams_.at(source);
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
  auto& [label, line] = stream->second;
  const std::string_view shown = std::string_view(line).substr(0, shown_);
  // A line that has wrapped cannot be erased.
  if (is_terminal() && std::cmp_less_equal(visible_width(label) + visible_width(shown), columns_)) {
    output_ += kEraseLine;
    erased_ = showing_;
    return;
  }
  if (!shown.ends_with('\r')) output_ += '\n';
  line.erase(0, shown_);
}

}  // namespace dtrain::launch
