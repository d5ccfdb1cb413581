#pragma once

#include <optional>

#include "launcher/supervisor/messages.h"

namespace dtrain::launch {

/// Turns the supervisor's looks at rank 0 into the lines of throughput.jsonl. They come further
/// apart as the attempt grows older, so that a long job's file stays small.
class ThroughputMeter {
 public:
  struct Line {
    int attempt = 0;
    std::int64_t step = 0;
    double steps_per_second = 0;
  };

  std::optional<Line> on_report(const RanksInspected& inspected);

 private:
  int attempt_ = -1;
  double began_at_ = 0;
  double measured_at_ = 0;
  std::int64_t step_ = 0;
};

}  // namespace dtrain::launch
