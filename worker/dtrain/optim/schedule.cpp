#include "dtrain/optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace dtrain {

double Schedule::factor(std::int64_t step) const {
  if (step < warmup_steps) return static_cast<double>(step + 1) / static_cast<double>(warmup_steps);
  const auto span = static_cast<double>(std::max<std::int64_t>(total_steps - warmup_steps, 1));
  const double done = std::min(static_cast<double>(step - warmup_steps) / span, 1.0);
  switch (name) {
    case ScheduleName::kLinear:
      return 1 - done;
    case ScheduleName::kCosine:
      return (1 + std::cos(std::numbers::pi * done)) / 2;
    case ScheduleName::kConstant:
      break;
  }
  return 1;
}

}  // namespace dtrain
