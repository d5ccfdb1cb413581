#include "launcher/output/filtered_log.h"

#include <algorithm>

#include "dtrain/text.h"

namespace dtrain::launch {

FilteredLog::FilteredLog(LogFile file, std::vector<std::string> texts)
    : file_(std::move(file)), texts_(std::move(texts)) {
  file_.write({});
}

std::function<void(std::string_view)> FilteredLog::feed(std::shared_ptr<FilteredLog> log,
                                                        std::string label) {
  const LineMerger::Source source = log->lines_.open("");
  return [log = std::move(log), label = std::move(label), source](std::string_view bytes) {
    log->lines_.append(source, bytes);
    for (const std::string& line : split(log->lines_.take(), '\n')) {
      const auto is_in_line = [&](const std::string& text) { return contains(line, text); };
      if (std::ranges::any_of(log->texts_, is_in_line)) log->file_.write(label + line + '\n');
    }
  };
}

}  // namespace dtrain::launch
