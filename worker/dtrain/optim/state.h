#pragma once

#include <torch/optim/optimizer.h>

#include "dtrain/tensors.h"

// An optimizer's state under keys such as `fc1.weight.exp_avg`, in the parameters' own shapes, so
// that it does not depend on whether or how the optimizer is sharded. `parameters` gives the names.
// These know SGD, Adam and AdamW, plain or in a ZeroOptimizer, and throw InputError for others.
namespace dtrain {

/// With ZeRO this is a collective, and only rank 0 gets the state. Otherwise it is not a copy.
TensorMap optimizer_state(torch::optim::Optimizer& optimizer, const TensorMap& parameters);

void load_optimizer_state(torch::optim::Optimizer& optimizer, const TensorMap& parameters,
                          const TensorMap& state);

/// The memory that the state takes on this rank.
std::int64_t optimizer_state_bytes(torch::optim::Optimizer& optimizer);

}  // namespace dtrain
