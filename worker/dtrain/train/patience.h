#pragma once

#include <optional>

#include "dtrain/score.h"
#include "dtrain/tensors.h"

namespace dtrain::detail {

/// Early stopping: counts the evaluations since the score last improved by more than `min_delta`.
class Patience {
 public:
  Patience(std::optional<std::int64_t> limit, double min_delta)
      : limit_(limit), min_delta_(min_delta) {}

  void note(const std::optional<Score>& score) {
    ++waited_;
    if (!score) return;
    const double gain = score->lower_is_better ? best_ - score->value : score->value - best_;
    if (score->name == name_ && gain <= min_delta_) return;
    std::tie(name_, best_, waited_) = std::tuple(score->name, score->value, 0);
  }

  bool has_run_out() const { return limit_ && waited_ >= *limit_; }

  TensorMap state_dict() const {
    return {{"name", borrow_bytes(name_).clone()},
            {"best", at::scalar_tensor(best_, at::kDouble)},
            {"waited", at::scalar_tensor(waited_, at::kLong)}};
  }

  /// A run that began without patience has no such state.
  void load_state_dict(const TensorMap& state) {
    if (state.empty()) return;
    name_ = view_of(state.at("name"));
    best_ = state.at("best").item<double>();
    waited_ = state.at("waited").item<std::int64_t>();
  }

 private:
  std::optional<std::int64_t> limit_;
  double min_delta_;
  std::string name_;
  double best_ = 0;
  std::int64_t waited_ = 0;
};

}  // namespace dtrain::detail
