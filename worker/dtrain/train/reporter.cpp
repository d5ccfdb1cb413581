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

void Reporter::record_test(const Evaluation& evaluation) {
  Figures figures{"test",
                  progress_.step,
                  progress_.epoch,
                  evaluation.figures,
                  {{"samples", evaluation.samples}}};
  if (figures.values.erase("confusion_matrix") > 0) {
    for (const at::Tensor& row : evaluation.totals.at("confusion_matrix").to(at::kLong).unbind())
      figures.confusion_matrix.emplace_back(row.const_data_ptr<std::int64_t>(),
                                            row.const_data_ptr<std::int64_t>() + row.numel());
  }
  std::string more;
  for (const auto& [name, value] : figures.values) more += strf("  {} {:.4f}", name, value);
  figures.values.insert({{"loss", evaluation.loss}, {"accuracy", evaluation.accuracy}});
  metrics_.write(figures);
  say(strf("epoch {}/{}  test loss {:.4f}{}  accuracy {:.2f}% on {}", progress_.epoch,
           progress_.epochs, evaluation.loss, more, 100 * evaluation.accuracy,
           count_of(evaluation.samples, "sample")));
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
