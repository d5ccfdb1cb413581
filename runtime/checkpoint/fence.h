#pragma once

#include <atomic>
#include <chrono>
#include <stop_token>
#include <thread>

namespace dtrain::runtime {

/// The work was given up from outside, by someone who has the reason.
class Abandoned : public std::exception {};

/// Keeps a node's threads from changing a checkpoint folder once its lease has run out, as it has
/// after a freeze. By then a later attempt may own that folder.
class Fence {
 public:
  using Clock = std::chrono::steady_clock;

  void open_until(Clock::time_point end) { end_ = end; }

  /// Waits until the lease holds. Throws Abandoned on a stop.
  void pass(const std::stop_token& stop) const {
    while (!stop.stop_requested() && Clock::now() >= end_.load())
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    if (stop.stop_requested()) throw Abandoned();
  }

 private:
  std::atomic<Clock::time_point> end_ = Clock::time_point::max();
};

}  // namespace dtrain::runtime
