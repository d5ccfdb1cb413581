#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/rank/error_file.h"

// Finds exceptions and crashes in what a rank has written, and cuts them down to a quote.
namespace dtrain::launch::tracebacks {

using Lines = std::vector<std::string>;
using Phrases = std::initializer_list<std::string_view>;

inline constexpr std::size_t kMostQuoted = 12;

/// In the exception with which PyTorch reports that.
inline constexpr std::string_view kWorkerDied = "DataLoader worker (pid";

/// The part of a rank's output that explains its end.
struct Finding {
  std::string message;
  Lines quote;
  Lines origin;   ///< The first error of a chain, which tells a cause from a consequence.
  Lines outcome;  ///< The last.
  std::size_t lines_after = 0;
};

bool contains_any(std::string_view text, Phrases phrases);

/// Non-blank lines as a terminal would have left them, less the `[rank1]: ` that PyTorch adds.
Lines readable_lines(std::string_view text);

Lines last_of(const Lines& lines, std::size_t count);

/// The last Python traceback, with those that it is chained to. A thread's counts only if there is
/// no other.
std::optional<Finding> find_exception(const Lines& lines);

/// The C++ runtime's account of an exception that nothing caught.
std::optional<Finding> find_uncaught_in_cpp(const Lines& lines);

/// A stack from Python's faulthandler or from our own library, innermost frame first.
std::optional<Finding> find_crash(const Lines& lines);

/// Adds a crash's stack to what explains it, in the room that is left.
void add_crash(Finding& finding, const Lines& stderr_lines);

Finding from_record(const RecordedError& record);
Finding from_last_words(const Lines& lines);

}  // namespace dtrain::launch::tracebacks
