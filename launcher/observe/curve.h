#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace dtrain::launch {

/// Any number of points in bounded memory. Neighbours are averaged once there are more than a
/// picture can show, but the last point stays exact.
class Curve {
 public:
  struct Point {
    double x = 0;
    double y = 0;
  };

  static constexpr std::size_t kMostPoints = 512;

  void add(Point point);

  std::vector<Point> points() const;

  /// The origin if the curve is empty.
  Point last() const { return last_.value_or(Point{}); }

 private:
  void average(Point point);

  std::vector<Point> means_;  // each of `stride_` points, but for the last
  std::size_t stride_ = 1;
  std::size_t in_last_mean_ = 1;
  std::optional<Point> last_;
};

}  // namespace dtrain::launch
