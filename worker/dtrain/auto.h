#pragma once

#include <memory>

#include "dtrain/data/auto_dataloader.h"
#include "dtrain/distributed/ddp.h"
#include "dtrain/nn/sync_batch_norm.h"
#include "dtrain/optim/zero.h"

// From a serial program to a distributed one. Each of auto_model, auto_optim and auto_dataloader
// works without the others, and in a process that was started alone.
namespace dtrain {

struct AutoModelOptions {
  bool sync_batchnorm = false;
  DdpOptions ddp;
};

/// Moves `model` to this rank's device and wraps it. A collective. The result has `forward`,
/// `parameters`, `train` and `eval`, as the model had.
template <class Module>
auto auto_model(std::shared_ptr<Module> model, const AutoModelOptions& options = {},
                const Group& group = world()) {
  model->to(group.device());
  if (options.sync_batchnorm) convert_sync_batchnorm(*model, group);
  return std::make_shared<DistributedDataParallel<Module>>(std::move(model), group, options.ddp);
}

template <class Module>
auto auto_model(const torch::nn::ModuleHolder<Module>& model, const AutoModelOptions& options = {},
                const Group& group = world()) {
  return auto_model(model.ptr(), options, group);
}

struct AutoOptimOptions {
  bool zero = false;
};

/// `optimizer` as it is, or with its state sharded. The learning rate is never scaled, because the
/// batch does not grow with the rank count.
inline std::shared_ptr<torch::optim::Optimizer> auto_optim(
    std::shared_ptr<torch::optim::Optimizer> optimizer, const AutoOptimOptions& options = {},
    const Group& group = world()) {
  if (!options.zero) return optimizer;
  return std::make_shared<ZeroOptimizer>(std::move(optimizer), group);
}

}  // namespace dtrain
