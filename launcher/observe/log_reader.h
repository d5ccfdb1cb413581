#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <utility>

#include "dtrain/files.h"

namespace dtrain::launch {

/// Reads what a LogFile writes. The log need not exist yet, and may be renamed to `<path>.1`
/// meanwhile. All of this throws std::system_error.
class LogReader {
 public:
  explicit LogReader(fs::path path) : path_(std::move(path)) {}

  /// Skips all but the last `count` lines that the log has now.
  void skip_to_last_lines(std::uint64_t count);

  /// The next bytes, or none if there are no more for now.
  std::string read();

  /// Whether, since the last call, the log was renamed twice between two reads, which may lose a
  /// part.
  bool take_gap() { return std::exchange(has_gap_, false); }

 private:
  struct Part {
    UniqueFd file;
    std::uint64_t position = 0;
  };

  void open_new_parts();

  fs::path path_;
  std::deque<Part> parts_;  // oldest first; the newest stays open, to be told from its successor
  bool has_gap_ = false;
};

}  // namespace dtrain::launch
