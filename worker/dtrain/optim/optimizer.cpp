#include "dtrain/optim/optimizer.h"

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include "dtrain/optim/state.h"
#include "dtrain/optim/zero.h"
#include "dtrain/tensors.h"

namespace dtrain {
namespace {

namespace optim = torch::optim;

/// The operands of a fused operator, which takes each tensor's memory as it lies.
struct Operands {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> first_moments;
  std::vector<at::Tensor> second_moments;
  std::vector<at::Tensor> steps;

  void add(const at::Tensor& parameter) {
    const at::Tensor& gradient = parameter.grad();
    parameters.push_back(parameter);
    gradients.push_back(
        laid_out_like(parameter, gradient.is_sparse() ? gradient.to_dense() : gradient));
  }
};

struct Controlled {
  virtual ~Controlled() = default;

  /// Calls `update(rate, overflowed)`, where the rate is a tensor or a number.
  template <class Update>
  void obey(double own_rate, const Update& update) const {
    const auto overflowed =
        controls.overflowed.defined() ? std::optional(controls.overflowed) : std::nullopt;
    controls.rate.defined() ? update(controls.rate, overflowed) : update(own_rate, overflowed);
  }

  detail::StepControls controls;
};

class FusedSgd final : public optim::SGD, public Controlled {
 public:
  using optim::SGD::SGD;

  at::Tensor step(LossClosure closure) override {
    at::Tensor loss = closure ? closure() : at::Tensor();
    const at::NoGradGuard no_grad;
    for (auto& group : param_groups_) {
      const auto& options = static_cast<optim::SGDOptions&>(group.options());
      Operands operands;
      for (const at::Tensor& parameter : group.params()) {
        if (!parameter.grad().defined()) continue;
        operands.add(parameter);
        if (options.momentum() != 0) operands.first_moments.push_back(momentum_of(parameter));
      }
      if (operands.parameters.empty()) continue;
      obey(options.lr(), [&](const auto& rate, const auto& overflowed) {
        at::_fused_sgd_(operands.parameters, operands.gradients, operands.first_moments,
                        options.weight_decay(), options.momentum(), rate, /*dampening=*/0,
                        options.nesterov(), /*maximize=*/false, /*is_first_step=*/false,
                        std::nullopt, overflowed);
      });
    }
    return loss;
  }

 private:
  // Without dampening, starting from zero is the same as starting from the first gradient.
  at::Tensor momentum_of(const at::Tensor& parameter) {
    auto& slot = state_[parameter.unsafeGetTensorImpl()];
    if (!slot) slot = std::make_unique<optim::SGDParamState>();
    at::Tensor& buffer = static_cast<optim::SGDParamState&>(*slot).momentum_buffer();
    if (!buffer.defined()) buffer = at::zeros_like(parameter);
    return buffer;
  }
};

template <class Base, class Options, class State>
class FusedAdam final : public Base, public Controlled {
 public:
  using Base::Base;

  at::Tensor step(optim::Optimizer::LossClosure closure) override {
    at::Tensor loss = closure ? closure() : at::Tensor();
    const at::NoGradGuard no_grad;
    for (auto& group : this->param_groups_) {
      Operands operands;
      for (const at::Tensor& parameter : group.params()) {
        if (!parameter.grad().defined()) continue;
        CountedState& state = state_of(parameter);
        operands.add(parameter);
        operands.first_moments.push_back(state.exp_avg());
        operands.second_moments.push_back(state.exp_avg_sq());
        operands.steps.push_back(state.steps);
        ++state.step();
      }
      if (!operands.parameters.empty()) update(operands, static_cast<Options&>(group.options()));
    }
    return loss;
  }

 private:
  struct CountedState : State, detail::StepCounter {};

  // A state that was loaded is of the plain type.
  CountedState& state_of(const at::Tensor& parameter) {
    void* const key = parameter.unsafeGetTensorImpl();
    auto& slot = this->state_[key];
    if (auto* const counted = dynamic_cast<CountedState*>(slot.get())) return *counted;
    auto state = std::make_unique<CountedState>();
    if (slot) {
      static_cast<State&>(*state) = static_cast<State&>(*slot);
    } else {
      state->exp_avg(at::zeros_like(parameter)).exp_avg_sq(at::zeros_like(parameter));
    }
    state->steps = at::full({}, state->step(), parameter.options().dtype(at::kFloat));
    slot = std::move(state);
    return static_cast<CountedState&>(*slot);
  }

  void update(const Operands& all, const Options& options) const {
    at::_foreach_add_(all.steps, 1);
    if (controls.overflowed.defined())
      at::_foreach_sub_(all.steps, std::vector(all.steps.size(), controls.overflowed));
    obey(options.lr(), [&](const auto& rate, const auto& overflowed) {
      const auto call = [&](const auto&... arguments) {
        std::is_same_v<Base, optim::AdamW> ? at::_fused_adamw_(arguments...)
                                           : at::_fused_adam_(arguments...);
      };
      call(all.parameters, all.gradients, all.first_moments, all.second_moments, at::TensorList(),
           all.steps, rate, std::get<0>(options.betas()), std::get<1>(options.betas()),
           options.weight_decay(), options.eps(),
           /*amsgrad=*/false, /*maximize=*/false, std::nullopt, overflowed);
    });
  }
};

template <class Base, class Options, class State>
std::shared_ptr<optim::Optimizer> make_adam(const OptimizerConfig& config,
                                            std::vector<at::Tensor> parameters) {
  return std::make_shared<FusedAdam<Base, Options, State>>(
      std::move(parameters), Options(config.peak_rate())
                                 .betas({config.betas.at(0), config.betas.at(1)})
                                 .eps(config.eps)
                                 .weight_decay(config.weight_decay));
}

std::shared_ptr<optim::Optimizer> make_whole(const OptimizerConfig& config,
                                             std::vector<at::Tensor> parameters) {
  switch (config.name) {
    case OptimizerName::kAdam:
      return make_adam<optim::Adam, optim::AdamOptions, optim::AdamParamState>(
          config, std::move(parameters));
    case OptimizerName::kAdamW:
      return make_adam<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>(
          config, std::move(parameters));
    case OptimizerName::kSgd:
      break;
  }
  return std::make_shared<FusedSgd>(std::move(parameters), optim::SGDOptions(config.peak_rate())
                                                               .momentum(config.momentum)
                                                               .nesterov(config.nesterov)
                                                               .weight_decay(config.weight_decay));
}

}  // namespace

std::shared_ptr<optim::Optimizer> make_optimizer(const OptimizerConfig& config,
                                                 std::vector<at::Tensor> parameters,
                                                 const Group& group) {
  auto whole = make_whole(config, std::move(parameters));
  return config.zero ? std::make_shared<ZeroOptimizer>(whole, group) : whole;
}

void detail::control_steps(optim::Optimizer& optimizer, const StepControls& controls) {
  auto* const zero = dynamic_cast<ZeroOptimizer*>(&optimizer);
  dynamic_cast<Controlled&>(zero != nullptr ? zero->inner() : optimizer).controls = controls;
}

void set_learning_rate(optim::Optimizer& optimizer, double rate) {
  for (auto& group : optimizer.param_groups()) group.options().set_lr(rate);
}

}  // namespace dtrain
