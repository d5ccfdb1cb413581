// Your own model and loop on any number of ranks:
//   dtrain launch --nproc-per-node 2 --no-python build/bin/example-own-loop
#include <iostream>

#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include "dtrain/data/generated.h"
#include "dtrain/data/sampler.h"
#include "dtrain/distributed/ddp.h"
#include "dtrain/metrics/evaluate.h"

namespace {

struct Net : torch::nn::Module {
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(28 * 28, 64));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(64, 10));

  torch::Tensor forward(const torch::Tensor& images) {
    return output(hidden(images.flatten(1)).relu());
  }
};

}  // namespace

int main() {
  const auto data = dtrain::generate_data(4000, 500);
  const auto group = dtrain::Group::from_environment();

  torch::manual_seed(0);
  dtrain::DistributedDataParallel model(std::make_shared<Net>(), group);
  torch::optim::SGD optimizer(model.module().parameters(),
                              torch::optim::SGDOptions(0.05).momentum(0.9));
  dtrain::ShardedSampler sampler({.samples = data.train.size(),
                                  .batch_size = 50,
                                  .rank = group.rank(),
                                  .world_size = group.size()});

  for (int step = 0; step < 3 * sampler.steps_per_epoch(); ++step) {
    const auto shard = sampler.next();
    const auto [images, labels] = data.train.batch(shard.indices);
    optimizer.zero_grad();
    const auto loss =
        torch::cross_entropy_loss(model.forward(images), labels, {}, at::Reduction::Sum);
    (loss * shard.loss_scale).backward();
    optimizer.step();
  }

  model.eval();
  const auto result = dtrain::evaluate([&](const auto& images) { return model.forward(images); },
                                       data.test, group, 100);
  if (group.rank() == 0) std::cout << "accuracy " << result.accuracy << '\n';
}
