#pragma once

#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "dtrain/files.h"

namespace dtrain {

/// Keeps keys in the order written, which makes the files easier to read.
using Json = nlohmann::ordered_json;

/// Serialises `value`. Bytes that are not UTF-8 become U+FFFD, where the library would throw.
/// Controls are written as escapes, so the text is safe on a terminal.
std::string to_text(const Json& value, int indent = -1);

/// For text from another program, which may nest without end. What lies deeper than 8 levels is
/// left out, and text that is not JSON gives a value that is not an object.
Json parse_shallow(std::string_view text);

/// The objects in a file of JSON lines; none if it is missing. Damaged lines are left out.
/// Throws std::system_error if it cannot be read.
std::vector<Json> read_json_lines(const fs::path& path);

/// The same from the byte at `position` on, holding one line in memory at a time.
void for_each_json_line(const fs::path& path, const std::function<void(Json&&)>& visit,
                        std::uint64_t position = 0);

/// Appends a JSON object per line. Each line reaches the file in one write, at once.
class JsonLines {
 public:
  explicit JsonLines(fs::path path);

  /// Writes `fields` after a `time` in epoch seconds. Throws std::system_error, leaving no
  /// partial line behind. Returns the line.
  std::string append(const Json& fields);

 private:
  fs::path path_;
  UniqueFd file_;
};

}  // namespace dtrain
