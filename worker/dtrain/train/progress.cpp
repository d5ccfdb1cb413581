#include "dtrain/train/progress.h"

#include <algorithm>

#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

std::string epoch_part(const Progress& progress) {
  return strf("epoch {}/{}", progress.epoch, progress.epochs);
}

std::string figures(const Progress& progress) {
  return strf("loss {:.4f}  {:.0f} samples/s  {} left", progress.loss, progress.samples_per_second,
              format_seconds(progress.seconds_left));
}

}  // namespace

std::string progress_line(const Progress& progress) {
  return strf("{}  step {}/{}  {}", epoch_part(progress), progress.step, progress.steps,
              figures(progress));
}

std::string progress_bar(const Progress& progress, int columns) {
  // The bar's width allows for the longest likely figures, so it does not jitter as they change.
  constexpr int kRoomForText = 68;
  constexpr int kWidest = 40;
  constexpr int kNarrowest = 5;
  const int width = std::min(columns - kRoomForText, kWidest);
  std::string line = epoch_part(progress);
  if (width >= kNarrowest) {
    const auto filled = static_cast<std::size_t>(width * progress.step / progress.steps);
    line += strf(" [{:<{}}]", std::string(filled, '#'), width);
  }
  line += strf(" {:3}%  {}", 100 * progress.step / progress.steps, figures(progress));
  return line.substr(0, static_cast<std::size_t>(std::max(columns - 1, 1)));
}

}  // namespace dtrain::detail
