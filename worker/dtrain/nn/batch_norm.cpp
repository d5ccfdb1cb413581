#include "dtrain/nn/batch_norm.h"

#include <ATen/ops/batch_norm_native.h>
#include <torch/csrc/autograd/custom_function.h>

#include "dtrain/nn/norm_passes.h"

namespace dtrain::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// What the backward pass needs from the forward pass. The tensors are float64.
struct NormMemory : torch::CustomClassHolder {
  std::shared_ptr<NormPasses> passes;
  std::optional<Group> group;
  at::Tensor count;  // of values per channel, on all ranks; at least 1
  at::Tensor mean;
  at::Tensor inverse_deviation;
  at::Tensor scale;
  at::ScalarType parameter_type = at::kFloat;
};

void update_running(const at::Tensor& running, const at::Tensor& value, const at::Tensor& weight) {
  if (running.defined()) running.copy_(at::lerp(running.to(at::kDouble), value, weight));
}

struct NormFunction : torch::autograd::Function<NormFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const at::Tensor& bias, const NormCall* call, AfterNorm fused) {
    auto kept = c10::make_intrusive<NormMemory>();
    kept->passes = NormPasses::make(x, fused);
    kept->group = call->group;
    kept->parameter_type = weight.scalar_type();

    const at::Tensor own = kept->passes->moments(x);
    const at::Tensor sums = at::cat({own, own.new_full({1, x.size(1)}, x.numel() / x.size(1))});
    if (call->group) call->group->all_reduce(sums);
    kept->count = sums[2].clamp_min(1);
    kept->mean = sums[0] / kept->count;
    const at::Tensor variance = ((sums[1] / kept->count) - kept->mean.square()).clamp_min_(0);
    kept->inverse_deviation = (variance + call->eps).rsqrt_();
    kept->scale = kept->inverse_deviation * weight;

    const at::Tensor momentum = sums[2].clamp_max(1).mul_(call->momentum);  // 0 without samples
    update_running(call->running_mean, kept->mean, momentum);
    update_running(call->running_var, variance * kept->count / (kept->count - 1).clamp_min_(1),
                   momentum);

    context->save_for_backward({x});
    context->saved_data["kept"] = c10::IValue::make_capsule(kept);
    return kept->passes->normalize(x, kept->scale, bias - (kept->mean * kept->scale));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "SyncBatchNorm cannot be differentiated twice");
    const auto& kept = static_cast<NormMemory&>(*context->saved_data["kept"].toCapsule());
    const at::Tensor x = context->get_saved_variables()[0];
    const at::Tensor sums = kept.passes->gradient_moments(x, gradients[0]);
    sums[1].sub_(sums[0] * kept.mean).mul_(kept.inverse_deviation);
    // The parameters' gradients stay this rank's own, for DDP to average.
    const at::Tensor own = sums.to(kept.parameter_type, /*non_blocking=*/false, /*copy=*/true);
    if (kept.group) kept.group->all_reduce(sums);

    const at::Tensor means = sums.mul_(kept.scale / kept.count).neg_();
    const at::Tensor slope = means[1] * kept.inverse_deviation;
    return {kept.passes->input_gradient(x, slope, means[0] - (slope * kept.mean)),
            own[1].clone(),
            own[0].clone(),
            {},
            {}};
  }
};

at::Tensor finish(at::Tensor y, AfterNorm done, AfterNorm wanted) {
  if (done < AfterNorm::kRelu && wanted >= AfterNorm::kRelu) y = y.relu();
  return done < wanted && wanted == AfterNorm::kReluAndMaxPool2 ? at::max_pool2d(y, 2) : y;
}

}  // namespace

at::Tensor batch_norm(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      const NormCall& call) {
  const bool has_kernels = NormPasses::has_kernels_for(input);
  const bool is_ours = call.uses_batch_statistics ? has_kernels || call.group || input.is_cpu()
                                                  : has_kernels && !at::GradMode::is_enabled();
  if (!is_ours) {
    return finish(at::native::batch_norm(input, weight, bias, call.running_mean, call.running_var,
                                         call.uses_batch_statistics, call.momentum, call.eps,
                                         at::globalContext().userEnabledCuDNN()),
                  AfterNorm::kNothing, call.after);
  }
  const AfterNorm fused = NormPasses::fusable(input, call.after);
  const at::Tensor gain = weight.defined() ? weight : input.new_ones({input.size(1)});
  const at::Tensor base = bias.defined() ? bias : input.new_zeros({input.size(1)});
  TORCH_CHECK(gain.numel() == input.size(1), "a BatchNorm of ", gain.numel(),
              " channels got an input of the shape ", input.sizes());
  if (call.uses_batch_statistics)
    return finish(NormFunction::apply(input, gain, base, &call, fused), fused, call.after);
  const at::Tensor scale = (call.running_var.to(at::kDouble) + call.eps).rsqrt_() * gain;
  return finish(
      NormPasses::make(input, fused)->normalize(input, scale, base - (call.running_mean * scale)),
      fused, call.after);
}

}  // namespace dtrain::detail
