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

}  // namespace dtrain
