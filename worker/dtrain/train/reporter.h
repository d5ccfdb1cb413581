#pragma once

#include <chrono>
#include <string>

#include "dtrain/log/metrics_log.h"
#include "dtrain/metrics/evaluate.h"
#include "dtrain/train/progress.h"

namespace dtrain::detail {

/// An evaluation for the metrics log, without its split and its step.
Figures figures_of(const Evaluation& evaluation);

/// "loss 0.2410  accuracy 91.20% on 10000 samples".
std::string describe_figures(const Evaluation& evaluation);

void warn_unless_finite(const std::string& split, const Evaluation& evaluation);

/// Tells the user, and the metrics log, how training goes. Only rank 0 has one.
class Reporter {
 public:
  /// With a `label` it is one of several, and begins each line with that in place of drawing a bar.
  Reporter(const fs::path& run_dir, const Progress& start, std::string label);
  ~Reporter();
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;

  void say(const std::string& line);

  /// After every step; `epoch` and `step` count from 1.
  void advance(std::int64_t epoch, std::int64_t step, std::int64_t samples);

  /// The mean `loss` over all ranks since the previous call.
  void record_training(double loss, double running_loss, double learning_rate);

  void record_evaluation(const std::string& split, const Evaluation& evaluation);

  double elapsed_seconds() const;

 private:
  using Clock = std::chrono::steady_clock;

  void draw_bar();
  void erase_bar();

  MetricsLog metrics_;
  Progress progress_;
  std::int64_t first_step_;
  std::string label_;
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
