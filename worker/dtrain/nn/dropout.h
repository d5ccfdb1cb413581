#pragma once

#include <optional>

#include <ATen/core/Generator.h>
#include <torch/nn/module.h>

namespace dtrain {

/// Dropout that can have a generator of its own, so that models in other threads do not disturb it.
class Dropout : public torch::nn::Module {
 public:
  enum class Unit {
    kElement,
    kSample,  ///< Stochastic depth: put it on a residual branch.
  };

  explicit Dropout(double share, Unit dropped = Unit::kElement) : rate(share), unit(dropped) {}

  at::Tensor forward(const at::Tensor& x) const {
    if (rate == 0 || !is_training()) return x;
    std::vector<std::int64_t> shape = x.sizes().vec();
    if (unit == Unit::kSample) std::fill(shape.begin() + 1, shape.end(), 1);
    return x * x.new_empty(shape).bernoulli_(1 - rate, generator).div_(1 - rate);
  }

  double rate;
  Unit unit;
  std::optional<at::Generator> generator;  ///< The device's default one, if unset.
};

}  // namespace dtrain
