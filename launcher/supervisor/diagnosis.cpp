#include "launcher/supervisor/diagnosis.h"

#include <algorithm>
#include <csignal>
#include <span>

#include <boost/core/demangle.hpp>

#include "dtrain/signals.h"
#include "dtrain/terminal.h"
#include "dtrain/text.h"
#include "runtime/error_file.h"

namespace dtrain::launch {
namespace {

using Lines = std::vector<std::string>;
using Phrases = std::initializer_list<std::string_view>;

constexpr std::size_t kMostQuoted = 12;

/// The part of a rank's stderr that explains its end.
struct Finding {
  std::string message;
  Lines quote;
  Lines origin;  ///< The first error of a chain, which tells a cause from a consequence.
};

bool contains_any(std::string_view text, Phrases phrases) {
  return std::ranges::any_of(phrases,
                             [&](std::string_view phrase) { return contains(text, phrase); });
}

/// Non-blank lines as a terminal would have left them, less the `[rank1]: ` that PyTorch adds.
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
      line = line.substr(0, kLongest - 100) + " ... " + line.substr(line.size() - 95);
    lines.push_back(printable(line));
  }
  return lines;
}

Lines slice(const Lines& lines, std::size_t begin, std::size_t end) {
  const auto part = std::span(lines).subspan(begin, std::min(end, lines.size()) - begin);
  return {part.begin(), part.end()};
}

Lines last_of(const Lines& lines, std::size_t count) {
  return slice(lines, lines.size() - std::min(count, lines.size()), lines.size());
}

/// The last line before `end` that `matches`.
template <class Predicate>
std::optional<std::size_t> find_last(std::size_t end, Predicate matches) {
  while (end-- > 0) {
    if (matches(end)) return end;
  }
  return std::nullopt;
}

std::optional<std::size_t> find_traceback(const Lines& lines, std::size_t end) {
  return find_last(end, [&](std::size_t at) {
    const bool is_incidental = at > 0 && lines[at - 1].starts_with("Exception ignored");
    return lines[at].ends_with("Traceback (most recent call last):") && !is_incidental;
  });
}

/// The "Type: text" line that ends the traceback which starts at `header`.
std::size_t exception_line(const Lines& lines, std::size_t header) {
  std::size_t at = header + 1;
  while (at + 1 < lines.size() && lines[at].starts_with(' ')) ++at;
  return std::min(at, lines.size() - 1);
}

bool joins_a_chain(const std::string& line) {
  return contains_any(
      line, {"During handling of the above exception", "The above exception was the direct cause"});
}

std::optional<Finding> find_exception(const Lines& lines) {
  auto header = find_traceback(lines, lines.size());
  if (!header) return std::nullopt;
  const std::size_t last = exception_line(lines, *header);
  std::size_t first_header = *header;
  std::size_t origin_end = lines.size();
  while (first_header > 0 && joins_a_chain(lines[first_header - 1])) {
    const auto earlier = find_traceback(lines, first_header);
    if (!earlier) break;
    origin_end = first_header - 1;
    first_header = *earlier;
  }
  const std::size_t first = exception_line(lines, first_header);

  // A message may go on for some lines, as that of a DataLoader worker's exception does.
  std::size_t end = last + 1;
  while (end < lines.size() && end < last + 4 && !lines[end].starts_with('[')) ++end;
  Lines quote = last_of(slice(lines, first_header, end), kMostQuoted);
  if (first + kMostQuoted < end) {
    quote[0] = lines[first];
    quote[1] = "...";
  }
  const std::string message =
      first == last ? lines[last] : strf("{} (then {})", lines[first], lines[last]);
  return Finding{message, quote, slice(lines, first, std::min(origin_end, first + 6))};
}

/// Our crash handler ends each frame with a mangled name, if it found one.
std::string demangled(const std::string& frame) {
  constexpr std::size_t kLongest = 120;
  const std::size_t start = frame.find(" _Z");
  if (start == std::string::npos) return frame;
  const std::string name = boost::core::demangle(frame.substr(start + 1).c_str());
  return frame.substr(0, start + 1) + name.substr(0, kLongest) +
         (name.size() > kLongest ? "..." : "");
}

/// A stack from Python's faulthandler or from our own library, innermost frame first.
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
  std::size_t at = std::max(starts({"Current thread"}).value_or(0), *banner) + 1;
  const auto is_frame = [](const std::string& line) {
    return line.starts_with(' ') && !contains(line, "/dtrain_program.py");
  };
  while (at < lines.size() && is_frame(lines[at]) && quote.size() < kMostQuoted)
    quote.push_back(demangled(lines[at++]));
  return Finding{reason.empty() ? lines[*banner] : reason.back(), quote,
                 last_of(slice(lines, 0, *banner), 40)};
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

// A reset connection counts only if it was the process group's: a failed download is a rank's own.
bool names_transport(const std::string& line) {
  return contains_any(line, {"gloo/", "gloo::", "gloo connect", "nccl", "c10d", "tcpstore",
                             "torch.distributed.dist"});
}

bool says_peer_is_silent(const std::string& line) {
  return contains_any(line, {"wait timeout after", "collective operation timeout",
                             "to pass monitoredbarrier", "timeout caused pair closure"}) ||
         (names_transport(line) &&
          contains_any(line, {"timed out", "socket timeout", "connect timeout"}));
}

bool says_peer_is_gone(const std::string& line) {
  return contains_any(
             line, {"connection closed by peer [", "ncclremoteerror", "remote process exited"}) ||
         (names_transport(line) &&
          contains_any(
              line, {"connection closed", "connection reset", "connection refused", "broken pipe",
                     "socket closed", "unexpectedly closed", "failed to recv"}));
}

bool says_memory_ran_out(const std::string& line) {
  return line.starts_with("memoryerror") ||
         contains_any(
             line, {"outofmemoryerror", "arraymemoryerror", "std::bad_alloc", "cuda out of memory",
                    "cuda error: out of memory", "defaultcpuallocator: can't allocate memory"});
}

bool any_line(const Lines& lines, bool (*says)(const std::string&)) {
  return std::ranges::any_of(lines, says, to_lower);
}

}  // namespace

Diagnosis diagnose(const RankEnd& end) {
  if (!end.start_error.empty()) {
    return {.kind = FailureKind::kCannotStart,
            .how = "could not start " + end.start_error,
            .permanent = true};
  }
  Diagnosis result{.kind = end.signal != 0 ? FailureKind::kSignal : FailureKind::kExit,
                   .how = end.signal != 0 ? "was killed by " + signal_name(end.signal)
                                          : strf("exited with status {}", end.exit_code)};
  const Lines lines = readable_lines(end.stderr_tail);
  const auto record = RecordedError::parse(end.error_file);
  // Python ends with 1 after an exception, or aborts on the way out. After any other end, a
  // traceback further up is one that the program had dealt with.
  const bool may_have_raised = end.exit_code == 1 || end.signal == SIGABRT;
  std::optional<Finding> finding = record ? from_record(*record) : find_exception(lines);
  const bool is_last_word =
      finding && end.signal == 0 && !lines.empty() && finding->message == lines.back();
  if (record || (finding && (may_have_raised || is_last_word))) {
    result.kind = FailureKind::kException;
  } else {
    finding = end.status() > 128 ? find_crash(lines) : std::nullopt;
  }
  const bool was_cut_down = !finding && end.signal != 0 && end.signal != SIGABRT;
  const Finding found = finding ? *finding : from_last_words(lines);
  result.quote = found.quote;
  if (!was_cut_down) result.message = found.message;
  if (record) {
    result.permanent = record->permanent;
    result.recorded_at = record->time;
  }

  // What a rank last wrote says nothing about a signal that came from outside.
  const Lines origin = record || end.signal == 0 || end.signal == SIGABRT ? found.origin : Lines{};
  if (end.killed_for_memory || any_line(origin, says_memory_ran_out)) {
    result.kind = FailureKind::kOutOfMemory;
    result.how = "ran out of memory and " + result.how;
  } else if (result.timed_out = any_line(origin, says_peer_is_silent);
             result.timed_out || any_line(origin, says_peer_is_gone)) {
    result.kind = FailureKind::kLostPeer;
  }
  return result;
}

}  // namespace dtrain::launch
