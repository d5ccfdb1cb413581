#pragma once

#include <cstdint>

#include "dtrain/config/choices.h"

namespace dtrain {

/// The learning rate as a function of the step, so it has no state to save.
struct Schedule {
  ScheduleName name = ScheduleName::kConstant;
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 1;

  /// The share of the peak rate for `step`, which counts from 0. It reaches 1 on the last step of
  /// the warm-up and would reach 0 one step after the end, so no step is wasted on a rate of 0.
  double factor(std::int64_t step) const;
};

}  // namespace dtrain
