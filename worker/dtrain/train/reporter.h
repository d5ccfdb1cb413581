#pragma once

#include <chrono>
#include <string>

#include "dtrain/json.h"
#include "dtrain/metrics/evaluate.h"
#include "dtrain/train/progress.h"

namespace dtrain::detail {

/// Tells the user, and metrics.jsonl, how training goes. Only rank 0 has one.
class Reporter {
 public:
  Reporter(const fs::path& metrics_file, std::int64_t epochs, std::int64_t steps);
  ~Reporter();
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;

  void say(const std::string& line);

  /// After every step; `epoch` and `step` count from 1.
  void advance(std::int64_t epoch, std::int64_t step, std::int64_t samples);

  /// The mean `loss` over all ranks since the previous call.
  void record_training(double loss, double learning_rate);

  void record_test(const Evaluation& evaluation);

  double elapsed_seconds() const;

 private:
  using Clock = std::chrono::steady_clock;

  void draw_bar();
  void erase_bar();

  JsonLines metrics_;
  Progress progress_;
  bool on_terminal_;
  bool bar_is_shown_ = false;
  Clock::time_point started_ = Clock::now();
  Clock::time_point step_started_ = started_;
  Clock::time_point next_draw_ = Clock::time_point::max();
  // Sums that forget old steps, for a rate that is steady but follows a change.
  double recent_samples_ = 0;
  double recent_seconds_ = 0;
  double recent_steps_ = 0;
};

}  // namespace dtrain::detail
