#pragma once

#include <functional>

#include <torch/optim/optimizer.h>

#include "dtrain/tensors.h"

// An optimizer's state under keys such as `fc1.weight.exp_avg`, in the parameters' own shapes, so
// that it does not depend on whether or how the optimizer is sharded. `parameters` gives the names.
// These know SGD, Adam and AdamW, plain or in a ZeroOptimizer, and throw InputError for others.
namespace dtrain {

/// It is not a copy. Sharded state is refused, since only a Checkpointer can save that.
TensorMap optimizer_state(torch::optim::Optimizer& optimizer, const TensorMap& parameters);

void load_optimizer_state(torch::optim::Optimizer& optimizer, const TensorMap& parameters,
                          const TensorMap& state);

/// The memory that the state takes on this rank.
std::int64_t optimizer_state_bytes(torch::optim::Optimizer& optimizer);

namespace detail {

/// Part of an Adam state whose steps are counted on the device. Its own number may be out of date.
struct StepCounter {
  virtual ~StepCounter() = default;
  at::Tensor steps;
};

/// The tensors of the state that a step changes. They are not copies.
std::vector<at::Tensor> optimizer_tensors(torch::optim::Optimizer& optimizer);

/// The state that this rank holds, which with ZeRO is a part of each tensor. It is not a copy.
std::map<std::string, TensorPart> held_optimizer_state(torch::optim::Optimizer& optimizer,
                                                       const TensorMap& parameters);

/// Replaces the state by one with the keys of `saved`. `fill` is called with each new tensor, or
/// with this rank's part of it.
void fill_optimizer_state(
    torch::optim::Optimizer& optimizer, const TensorMap& parameters, const TensorShapes& saved,
    const std::function<void(const std::string& key, const TensorPart&)>& fill);

/// `into`, filled from the whole tensor.
void copy_part(const at::Tensor& whole, const TensorPart& into);

}  // namespace detail
}  // namespace dtrain
