#pragma once

#include <cmath>
#include <span>

#include "dtrain/tensors.h"

namespace dtrain::detail {

/// The training loss on its way to the next line of the log. It is the same on every rank.
class LossTally {
 public:
  void expect(std::int64_t samples) { batch_sizes_.push_back(samples); }

  void add(std::span<const double> losses) {
    constexpr double kDecay = 0.98;
    for (std::size_t i = 0; i < losses.size(); ++i) {
      const auto samples = static_cast<double>(batch_sizes_.at(i));
      sum_ += losses[i];
      samples_ += samples;
      running_ = std::isnan(running_) ? losses[i] / samples
                                      : std::lerp(losses[i] / samples, running_, kDecay);
    }
    batch_sizes_.erase(batch_sizes_.begin(), batch_sizes_.begin() + std::ssize(losses));
  }

  double take_mean() { return std::exchange(sum_, 0) / std::exchange(samples_, 0); }
  double running_average() const { return running_; }

  TensorMap state_dict() const {
    return {{"values", at::tensor({sum_, samples_, running_}, at::kDouble)}};
  }

  void load_state_dict(const TensorMap& state) {
    const auto values = state.at("values").accessor<double, 1>();
    std::tie(sum_, samples_, running_) = std::tuple(values[0], values[1], values[2]);
  }

 private:
  std::vector<std::int64_t> batch_sizes_;
  double sum_ = 0;
  double samples_ = 0;
  double running_ = std::nan("");
};

}  // namespace dtrain::detail
