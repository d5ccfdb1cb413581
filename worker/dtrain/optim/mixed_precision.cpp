#include "dtrain/optim/mixed_precision.h"

#include <ATen/autocast_mode.h>

namespace dtrain {

Autocast::Autocast(c10::Device device, Precision precision)
    : device_(device.type()),
      was_enabled_(at::autocast::is_autocast_enabled(device_)),
      previous_type_(at::autocast::get_autocast_dtype(device_)) {
  at::autocast::increment_nesting();
  at::autocast::set_autocast_enabled(device_, precision != Precision::kFp32);
  at::autocast::set_autocast_dtype(device_,
                                   precision == Precision::kFp16 ? at::kHalf : at::kBFloat16);
}

Autocast::~Autocast() {
  // The cache holds low-precision copies of the weights, which the next step outdates.
  if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, previous_type_);
}

LossScaler::LossScaler(Group group, const LossScalerOptions& options)
    : group_(std::move(group)),
      growth_interval_(options.growth_interval),
      scale_(options.initial_scale) {}

bool LossScaler::unscale(torch::optim::Optimizer& optimizer) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const at::Tensor& gradient = parameter.grad();
      if (gradient.defined())
        gradients.push_back(gradient.is_sparse() ? gradient._values() : gradient);
    }
  }
  const auto options = at::TensorOptions(group_.device()).dtype(at::kFloat);
  at::Tensor overflowed = at::zeros({1}, options);
  if (!gradients.empty())
    at::_amp_foreach_non_finite_check_and_unscale_(gradients, overflowed,
                                                   at::full({1}, 1 / scale_, options));
  group_.all_reduce(overflowed, Reduction::kMax);
  if (overflowed.item<float>() != 0) {
    scale_ /= 2;
    good_steps_ = 0;
    return false;
  }
  if (++good_steps_ % growth_interval_ == 0) scale_ *= 2;
  return true;
}

TensorMap LossScaler::state_dict() const {
  return {{"scale", at::scalar_tensor(scale_, at::kDouble)},
          {"good_steps", at::scalar_tensor(good_steps_, at::kLong)}};
}

void LossScaler::load_state_dict(const TensorMap& state) {
  scale_ = state.at("scale").item<double>();
  good_steps_ = state.at("good_steps").item<std::int64_t>();
}

}  // namespace dtrain
