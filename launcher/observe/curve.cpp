#include "launcher/observe/curve.h"

#include <cmath>
#include <utility>

namespace dtrain::launch {
namespace {

Curve::Point between(Curve::Point from, Curve::Point to, double share) {
  return {std::lerp(from.x, to.x, share), std::lerp(from.y, to.y, share)};
}

}  // namespace

void Curve::add(Point point) {
  if (const auto previous = std::exchange(last_, point)) average(*previous);
}

void Curve::average(Point point) {
  if (in_last_mean_ < stride_) {
    means_.back() = between(means_.back(), point, 1 / static_cast<double>(++in_last_mean_));
    return;
  }
  // One place is kept for the last point, and an even count halves without a rest.
  if (means_.size() == kMostPoints - 2) {
    for (std::size_t pair = 0; pair < means_.size() / 2; ++pair)
      means_[pair] = between(means_[2 * pair], means_[(2 * pair) + 1], 0.5);
    means_.resize(means_.size() / 2);
    stride_ *= 2;
  }
  means_.push_back(point);
  in_last_mean_ = 1;
}

std::vector<Curve::Point> Curve::points() const {
  std::vector<Point> all = means_;
  if (last_) all.push_back(*last_);
  return all;
}

}  // namespace dtrain::launch
