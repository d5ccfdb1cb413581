#include "dtrain/train/reporter.h"

#include <unistd.h>

#include <nlohmann/json.hpp>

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

Reporter::Reporter(const fs::path& metrics_file, std::int64_t epochs, std::int64_t steps)
    : metrics_(metrics_file),
      progress_{.epochs = epochs, .steps = steps},
      on_terminal_(can_redraw(STDOUT_FILENO)) {}

Reporter::~Reporter() { erase_bar(); }

void Reporter::say(const std::string& line) {
  erase_bar();
  print(line + '\n');
  step_started_ = Clock::now();
}

void Reporter::advance(std::int64_t epoch, std::int64_t step, std::int64_t samples) {
  // The first steps pay for one-time set-up, and are soon forgotten.
  const double memory = step <= 3 ? 0 : 0.98;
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

void Reporter::record_training(double loss, double learning_rate) {
  progress_.loss = loss;
  metrics_.append({{"split", "train"},
                   {"step", progress_.step},
                   {"epoch", progress_.epoch},
                   {"loss", loss},
                   {"lr", learning_rate},
                   {"samples_per_second", std::round(progress_.samples_per_second)}});
  if (on_terminal_) {
    draw_bar();
  } else {
    say(progress_line(progress_));
  }
}

void Reporter::record_test(const Evaluation& evaluation) {
  metrics_.append({{"split", "test"},
                   {"step", progress_.step},
                   {"epoch", progress_.epoch},
                   {"loss", evaluation.loss},
                   {"accuracy", evaluation.accuracy},
                   {"samples", evaluation.samples}});
  say(strf("epoch {}/{}  test loss {:.4f}  accuracy {:.2f}% on {}", progress_.epoch,
           progress_.epochs, evaluation.loss, 100 * evaluation.accuracy,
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
