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
      scale_(at::full({}, options.initial_scale,
                      at::TensorOptions(group_.device()).dtype(at::kFloat))),
      good_steps_(at::zeros_like(scale_, at::kInt)),
      overflowed_(at::zeros_like(scale_)) {}

bool LossScaler::unscale(torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> gradients;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (parameter.grad().defined()) gradients.push_back(parameter.grad());
    }
  }
  return unscale_on_device(gradients).item<float>() == 0;
}

const at::Tensor& LossScaler::unscale_on_device(const std::vector<at::Tensor>& gradients) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> dense;
  dense.reserve(gradients.size());
  for (const at::Tensor& gradient : gradients)
    dense.push_back(gradient.is_sparse() ? gradient._values() : gradient);
  overflowed_.zero_();
  if (!dense.empty())
    at::_amp_foreach_non_finite_check_and_unscale_(dense, overflowed_, scale_.reciprocal());
  group_.all_reduce(overflowed_, Reduction::kMax);
  at::_amp_update_scale_(scale_, good_steps_, overflowed_, /*scale_growth_factor=*/2,
                         /*scale_backoff_factor=*/0.5, growth_interval_);
  return overflowed_;
}

TensorMap LossScaler::state_dict() const {
  return {{"scale", scale_.to(c10::kCPU, at::kDouble)},
          {"good_steps", good_steps_.to(c10::kCPU, at::kLong)}};
}

void LossScaler::load_state_dict(const TensorMap& state) {
  scale_.copy_(state.at("scale"));
  good_steps_.copy_(state.at("good_steps") % growth_interval_);
}

}  // namespace dtrain
