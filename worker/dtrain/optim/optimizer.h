#pragma once

#include <memory>
#include <vector>

#include <torch/optim/optimizer.h>

#include "dtrain/config/config.h"
#include "dtrain/distributed/group.h"

namespace dtrain {

/// LibTorch's SGD, Adam or AdamW, with a step that is one pass over memory. With `config.zero` it
/// is sharded over `group`.
std::shared_ptr<torch::optim::Optimizer> make_optimizer(const OptimizerConfig& config,
                                                        std::vector<at::Tensor> parameters,
                                                        const Group& group = world());

/// Sets the learning rate of every parameter group.
void set_learning_rate(torch::optim::Optimizer& optimizer, double rate);

namespace detail {

/// Numbers on the device that a step obeys, so that the host need not know them.
struct StepControls {
  at::Tensor rate;        ///< In place of the learning rate of every group.
  at::Tensor overflowed;  ///< If this is defined and 1, the step changes nothing.
};

/// For an optimizer from `make_optimizer`. It reads the tensors at each of its steps.
void control_steps(torch::optim::Optimizer& optimizer, const StepControls& controls);

}  // namespace detail

}  // namespace dtrain
