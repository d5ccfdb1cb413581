#pragma once

#include <chrono>
#include <utility>

#include "dtrain/runtime/liveness.h"

namespace dtrain::runtime {

/// The time that steps take, without what happens between them. The launcher's goodput comes from
/// it.
class StepTimer {
 public:
  using Clock = std::chrono::steady_clock;

  /// Of all steps of the run, also those of earlier attempts.
  double total_seconds() const { return total_.count(); }

  void restore(double total_seconds) {
    total_ = std::chrono::duration<double>(total_seconds);
    detail::report_restored_steps(total_);
  }

  void begin_step() { began_ = Clock::now(); }

  /// Returns the step's time. The next one is taken to begin at once.
  Clock::duration end_step() {
    const Clock::time_point now = Clock::now();
    detail::report_step_done(began_, now);
    total_ += now - began_;
    return now - std::exchange(began_, now);
  }

 private:
  Clock::time_point began_ = Clock::now();
  std::chrono::duration<double> total_{};
};

}  // namespace dtrain::runtime
