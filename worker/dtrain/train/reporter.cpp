#include "dtrain/train/reporter.h"

#include <unistd.h>

#include <cmath>

#include "dtrain/terminal.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

// A closed console is no reason to stop training.
void print(std::string_view text) { std::ignore = write_all(STDOUT_FILENO, text); }

double seconds(std::chrono::steady_clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace

Figures figures_of(const Evaluation& evaluation) {
  Figures figures{.values = evaluation.figures, .counts = {{"samples", evaluation.samples}}};
  if (figures.values.erase("confusion_matrix") > 0) {
    for (const at::Tensor& row : evaluation.totals.at("confusion_matrix").to(at::kLong).unbind())
      figures.confusion_matrix.emplace_back(row.const_data_ptr<std::int64_t>(),
                                            row.const_data_ptr<std::int64_t>() + row.numel());
  }
  figures.values["loss"] = evaluation.loss;
  if (!std::isnan(evaluation.accuracy)) figures.values["accuracy"] = evaluation.accuracy;
  return figures;
}

std::string describe_figures(const Evaluation& evaluation) {
  std::string text = strf("loss {:.4f}", evaluation.loss);
  for (const auto& [name, value] : evaluation.figures) {
    // A figure in the targets' units may be very small.
    const bool is_tiny = value != 0 && std::abs(value) < 0.001;
    if (name != "confusion_matrix")
      text += is_tiny ? strf("  {} {:.3e}", name, value) : strf("  {} {:.4f}", name, value);
  }
  if (!std::isnan(evaluation.accuracy))
    text += strf("  accuracy {:.2f}%", 100 * evaluation.accuracy);
  return strf("{} on {}", text, count_of(evaluation.samples, "sample"));
}

void warn_unless_finite(const std::string& split, const Evaluation& evaluation) {
  if (!std::isfinite(evaluation.loss))
    log_warning("the ", split,
                " loss is not finite; look for NaN or very large values in that data");
}

Reporter::Reporter(const fs::path& run_dir, const Progress& start, std::string label)
    : metrics_(run_dir, start.step, /*writes=*/true),
      progress_(start),
      first_step_(start.step + 1),
      label_(std::move(label)),
      on_terminal_(label_.empty() && can_redraw(STDOUT_FILENO)) {}

Reporter::~Reporter() { erase_bar(); }

void Reporter::say(const std::string& line) {
  erase_bar();
  print(label_ + line + '\n');
  step_started_ = Clock::now();
}

void Reporter::advance(std::int64_t epoch, std::int64_t step, std::int64_t samples) {
  // The first steps pay for one-time set-up, and are soon forgotten.
  const double memory = step < first_step_ + 3 ? 0 : 0.98;
  const auto now = Clock::now();
  recent_seconds_ = (memory * recent_seconds_) + seconds(now - std::exchange(step_started_, now));
  recent_samples_ = (memory * recent_samples_) + static_cast<double>(samples);
  recent_steps_ = (memory * recent_steps_) + 1;

  progress_.epoch = epoch;
  progress_.step = step;
  progress_.samples_per_second = recent_samples_ / recent_seconds_;
  progress_.seconds_left =
      static_cast<double>(progress_.steps - step) * recent_seconds_ / recent_steps_;
  if (now >= next_draw_) draw_bar();
}

void Reporter::record_training(double loss, double running_loss, double learning_rate) {
  progress_.loss = loss;
  metrics_.write({"train",
                  progress_.step,
                  progress_.epoch,
                  {{"loss", loss},
                   {"running_loss", running_loss},
                   {"lr", learning_rate},
                   {"samples_per_second", std::round(progress_.samples_per_second)}}});
  if (on_terminal_) {
    draw_bar();
  } else {
    say(progress_line(progress_));
  }
}

void Reporter::record_evaluation(const std::string& split, const Evaluation& evaluation) {
  Figures figures = figures_of(evaluation);
  std::tie(figures.split, figures.step, figures.epoch) =
      std::tie(split, progress_.step, progress_.epoch);
  metrics_.write(figures);
  say(strf("epoch {}/{}  {} {}", progress_.epoch, progress_.epochs, split,
           describe_figures(evaluation)));
  warn_unless_finite(split, evaluation);
}

double Reporter::elapsed_seconds() const { return seconds(Clock::now() - started_); }

void Reporter::draw_bar() {
  print(std::string(kEraseLine) + progress_bar(progress_, terminal_size(STDOUT_FILENO).columns));
  bar_is_shown_ = true;
  next_draw_ = Clock::now() + std::chrono::milliseconds(100);
}

void Reporter::erase_bar() {
  if (std::exchange(bar_is_shown_, false)) print(kEraseLine);
}

}  // namespace dtrain::detail
