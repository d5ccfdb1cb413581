#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "dtrain/files.h"
#include "dtrain/log/logger.h"

namespace dtrain {
namespace detail {
class MetricsFile;
}

struct Figures {
  std::string split;  ///< Such as "train" or "test".
  std::int64_t step = 0;
  std::int64_t epoch = 0;
  std::map<std::string, double> values;
  std::map<std::string, std::int64_t> counts;  ///< These two are not for TensorBoard.
  std::vector<std::vector<std::int64_t>> confusion_matrix;
};

/// Writes figures to `metrics.jsonl` and `tensorboard/` in a folder. It does nothing off rank 0.
/// Failing to write is reported once, and is no error.
class MetricsLog {
 public:
  /// What the folder holds from after `resumed_step` is dropped, so that no step appears twice.
  explicit MetricsLog(const fs::path& folder, std::int64_t resumed_step = 0,
                      bool writes = is_main_rank());
  ~MetricsLog();
  MetricsLog(const MetricsLog&) = delete;
  MetricsLog& operator=(const MetricsLog&) = delete;

  void write(const Figures& figures);

 private:
  std::unique_ptr<detail::MetricsFile> file_;
};

}  // namespace dtrain
