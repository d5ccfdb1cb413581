#include "launcher/supervisor/tracebacks.h"

#include <algorithm>
#include <set>
#include <span>

#include <boost/core/demangle.hpp>

#include "dtrain/terminal.h"
#include "dtrain/text.h"
#include "launcher/supervisor/stacks.h"

namespace dtrain::launch::tracebacks {
namespace {

Lines slice(const Lines& lines, std::size_t begin, std::size_t end) {
  const auto part = std::span(lines).subspan(begin, std::min(end, lines.size()) - begin);
  return {part.begin(), part.end()};
}

/// The last line before `end` that `matches`.
template <class Predicate>
std::optional<std::size_t> find_last(std::size_t end, Predicate matches) {
  while (end-- > 0) {
    if (matches(end)) return end;
  }
  return std::nullopt;
}

std::optional<std::size_t> find_traceback(const Lines& lines, std::size_t end,
                                          bool skips_threads = false) {
  return find_last(end, [&](std::size_t at) {
    const bool is_incidental =
        at > 0 && (lines[at - 1].starts_with("Exception ignored") ||
                   (skips_threads && lines[at - 1].starts_with("Exception in thread")));
    return lines[at].ends_with("Traceback (most recent call last):") && !is_incidental;
  });
}

/// The "Type: text" line that ends the traceback which starts at `header`.
std::size_t exception_line(const Lines& lines, std::size_t header) {
  std::size_t at = header + 1;
  // loguru marks one frame with an arrow.
  while (at + 1 < lines.size() && (lines[at].starts_with(' ') || lines[at].starts_with("> File")))
    ++at;
  return std::min(at, lines.size() - 1);
}

bool joins_a_chain(const std::string& line) {
  return contains_any(
      line, {"During handling of the above exception", "The above exception was the direct cause"});
}

/// The end of a traceback, after its `cause` and the program's own frame if those lie further up.
Lines quote_traceback(const Lines& traceback, std::size_t cause) {
  std::size_t own = find_own_frame(slice(traceback, 0, cause), /*is_innermost_first=*/false);
  if (own == cause) own = find_own_frame(traceback, /*is_innermost_first=*/false);
  std::set<std::size_t> wanted{cause};
  if (own < traceback.size()) wanted.insert(own);
  if (own + 1 < traceback.size() && traceback[own + 1].starts_with("    ")) wanted.insert(own + 1);
  for (std::size_t tail = kMostQuoted;; --tail) {
    std::set<std::size_t> kept = wanted;
    for (std::size_t at = traceback.size() - std::min(tail, traceback.size());
         at < traceback.size(); ++at)
      kept.insert(at);
    Lines quote;
    for (const std::size_t at : kept) {
      if (!quote.empty() && !kept.contains(at - 1)) quote.emplace_back("...");
      quote.push_back(traceback[at]);
    }
    if (quote.size() <= kMostQuoted) return quote;
  }
}

/// "in DataLoader worker process 1", if the traceback at `header` is one that the loader passed on.
std::string worker_of(const Lines& lines, std::size_t header) {
  const std::size_t at =
      header == 0 ? std::string::npos : lines[header - 1].find(" in DataLoader worker");
  return at == std::string::npos
             ? ""
             : lines[header - 1].substr(at + 1, lines[header - 1].find('.', at) - at - 1);
}

/// Our crash handler ends each frame with a mangled name, if it found one.
std::string demangled(const std::string& frame) {
  constexpr std::size_t kLongest = 120;
  const std::size_t start = frame.find(" _Z");
  if (start == std::string::npos) return frame;
  const std::string name = boost::core::demangle(frame.substr(start + 1).c_str());
  return frame.substr(0, start + 1) + std::string(head_of(name, kLongest)) +
         (name.size() > kLongest ? "..." : "");
}

}  // namespace

bool contains_any(std::string_view text, Phrases phrases) {
  return std::ranges::any_of(phrases,
                             [&](std::string_view phrase) { return contains(text, phrase); });
}

Lines readable_lines(std::string_view text) {
  constexpr std::size_t kLongest = 400;
  Lines lines;
  for (std::string& line : split(without_escapes(text), '\n')) {
    line.erase(line.find_last_not_of(" \t\r") + 1);
    line.erase(0, line.rfind('\r') + 1);
    if (const std::size_t end = line.find("]:"); line.starts_with("[rank") && end < 12)
      line.erase(0, end + 3);
    const bool is_underline =
        line.starts_with(' ') && line.find_first_not_of(" ~^") == std::string::npos;
    if (line.empty() || is_underline) continue;
    if (line.size() > kLongest)
      line = strf("{} ... {}", head_of(line, kLongest - 100), tail_of(line, 95));
    lines.push_back(printable(line));
  }
  return lines;
}

Lines last_of(const Lines& lines, std::size_t count) {
  return slice(lines, lines.size() - std::min(count, lines.size()), lines.size());
}

std::optional<Finding> find_exception(const Lines& lines) {
  auto header = find_traceback(lines, lines.size(), /*skips_threads=*/true);
  if (!header) header = find_traceback(lines, lines.size());
  if (!header) return std::nullopt;
  const std::size_t last = exception_line(lines, *header);
  std::size_t first_header = *header;
  std::size_t origin_end = lines.size();
  // What a loader was doing when it noticed its worker's death is beside the point.
  const bool stands_alone = contains(lines[last], kWorkerDied);
  while (!stands_alone && first_header > 0 && joins_a_chain(lines[first_header - 1])) {
    const auto earlier = find_traceback(lines, first_header);
    if (!earlier) break;
    origin_end = first_header - 1;
    first_header = *earlier;
  }
  const std::size_t first = exception_line(lines, first_header);

  // A message may go on for some lines.
  std::size_t end = last + 1;
  while (end < lines.size() && end < last + 4 && !lines[end].starts_with('[') &&
         !lines[end].starts_with("Exception i"))
    ++end;
  std::string message =
      first == last ? lines[last] : strf("{} (then {})", lines[first], lines[last]);
  std::size_t begin = first_header;
  if (const std::string worker = worker_of(lines, first_header); !worker.empty()) {
    message += strf(" ({})", worker);
    begin = find_traceback(lines, first_header).value_or(first_header - 1);
  }
  Lines quote = quote_traceback(slice(lines, begin, end), first - begin);
  return Finding{message, quote, slice(lines, first, std::min(origin_end, first + 6)),
                 slice(lines, last, end), lines.size() - last - 1};
}

std::optional<Finding> find_uncaught_in_cpp(const Lines& lines) {
  constexpr std::string_view kLabel = "what():";
  const auto what =
      find_last(lines.size(), [&](std::size_t at) { return trim(lines[at]).starts_with(kLabel); });
  if (!what) return std::nullopt;
  std::size_t end = *what + 1;
  while (end < lines.size() && end < *what + 4 &&
         !contains_any(lines[end], {"Exception raised from", "frame #", "Fatal "}))
    ++end;
  const bool has_type = *what > 0 && contains(lines[*what - 1], "terminate called");
  const Lines account = slice(lines, has_type ? *what - 1 : *what, end);
  return Finding{std::string(trim(trim(lines[*what]).substr(kLabel.size()))), account, account};
}

std::optional<Finding> find_crash(const Lines& lines) {
  const auto starts = [&](Phrases beginnings) {
    return find_last(lines.size(), [&](std::size_t at) {
      return std::ranges::any_of(beginnings,
                                 [&](auto text) { return lines[at].starts_with(text); });
    });
  };
  const auto banner = starts({"Fatal Python error", "Fatal signal"});
  if (!banner) return std::nullopt;
  // An abort is explained just before the stack, by the C++ runtime or an assertion.
  const Lines reason = contains_any(lines[*banner], {"Aborted", "SIGABRT"})
                           ? last_of(slice(lines, 0, *banner), 3)
                           : Lines{};
  Lines quote = reason;
  quote.push_back(lines[*banner]);
  const std::size_t top =
      std::max(starts({"Current thread", "Stack (most"}).value_or(0), *banner) + 1;
  Lines frames;
  for (std::size_t at = top; at < lines.size() && lines[at].starts_with(' '); ++at) {
    if (contains(lines[at], "/_dtrain/standby/program.py")) break;
    if (!contains(lines[at], "/_dtrain/")) frames.push_back(demangled(lines[at]));
  }
  // A thread of C++'s has no frames of the program's, and the main thread is listed last.
  if (find_own_frame(frames, /*is_innermost_first=*/true) == frames.size()) {
    const Place main = threads_in(join(slice(lines, *banner, lines.size()), "\n"))[0];
    const std::size_t own = find_own_frame(main, /*is_innermost_first=*/true);
    if (own < main.size()) frames.push_back("  main thread: " + main[own]);
  }
  std::ranges::move(abridge(frames, kMostQuoted - quote.size()), std::back_inserter(quote));
  return Finding{reason.empty() ? lines[*banner] : reason.back(), quote,
                 last_of(slice(lines, 0, *banner), 40)};
}

void add_crash(Finding& finding, const Lines& stderr_lines) {
  constexpr std::size_t kMostFrames = 5;
  const auto crash = find_crash(stderr_lines);
  if (!crash) return;
  const auto banner = std::ranges::find_if(
      crash->quote, [](const std::string& line) { return line.starts_with("Fatal "); });
  const Lines stack = abridge({banner, crash->quote.end()}, kMostFrames + 1);
  if (finding.quote.size() + stack.size() > kMostQuoted) {
    const std::size_t own = find_own_frame(finding.quote, /*is_innermost_first=*/false);
    finding.quote = slice(finding.quote, own, own + 2);
    finding.quote.insert(finding.quote.end(), {"...", finding.message});
  }
  finding.quote.insert(finding.quote.end(), stack.begin(), stack.end());
}

Finding from_record(const RecordedError& record) {
  if (auto exception = find_exception(readable_lines(record.stack))) return *exception;
  const Lines lines = readable_lines(record.message);
  return {lines.empty() ? "" : lines[0], slice(lines, 0, kMostQuoted),
          slice(lines, 0, kMostQuoted)};
}

Finding from_last_words(const Lines& lines) {
  return {lines.empty() ? "" : lines.back(), last_of(lines, kMostQuoted), last_of(lines, 3)};
}

}  // namespace dtrain::launch::tracebacks
