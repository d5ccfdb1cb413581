#pragma once

#include <memory>
#include <vector>

#include <torch/optim/optimizer.h>

#include "dtrain/config/config.h"

namespace dtrain {

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const OptimizerConfig& config,
                                                        std::vector<at::Tensor> parameters);

/// Sets the learning rate of every parameter group.
void set_learning_rate(torch::optim::Optimizer& optimizer, double rate);

}  // namespace dtrain
