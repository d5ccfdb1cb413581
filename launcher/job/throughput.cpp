#include "launcher/job/throughput.h"

#include <algorithm>
#include <utility>

namespace dtrain::launch {

std::optional<ThroughputMeter::Line> ThroughputMeter::on_report(const RanksInspected& inspected) {
  if (inspected.ranks.empty() || inspected.ranks[0].rank != 0 || inspected.ranks[0].step == 0)
    return std::nullopt;
  const RankProgress& seen = inspected.ranks[0];
  if (std::exchange(attempt_, inspected.attempt) != inspected.attempt || seen.step < step_) {
    began_at_ = measured_at_ = seen.taken_at;
    step_ = seen.step;
  }
  const double seconds = seen.taken_at - measured_at_;
  if (seen.step == step_ || seconds < std::clamp((seen.taken_at - began_at_) / 100, 0.5, 30.0))
    return std::nullopt;
  measured_at_ = seen.taken_at;
  const std::int64_t steps = seen.step - std::exchange(step_, seen.step);
  return Line{attempt_, step_, static_cast<double>(steps) / seconds};
}

}  // namespace dtrain::launch
