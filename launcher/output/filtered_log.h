#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "launcher/output/line_merger.h"
#include "launcher/output/log_file.h"

namespace dtrain::launch {

/// Collects, from all ranks, the lines that contain any of some texts.
class FilteredLog {
 public:
  FilteredLog(LogFile file, std::vector<std::string> texts);

  /// A function that takes one rank's bytes. `label` goes before each line that is kept.
  static std::function<void(std::string_view)> feed(std::shared_ptr<FilteredLog> log,
                                                    std::string label);

 private:
  LogFile file_;
  std::vector<std::string> texts_;
  LineMerger lines_;
};

}  // namespace dtrain::launch
