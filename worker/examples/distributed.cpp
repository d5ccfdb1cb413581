// serial.cpp on three ranks, with the same result. Run it by itself or under any launcher.
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include "dtrain/auto.h"
#include "dtrain/log/logger.h"
#include "dtrain/parallel.h"
#include "toy.h"

int main() {
  torch::manual_seed(0);
  Points data;
  auto net = std::make_shared<Net>();

  return dtrain::Parallel({.nproc_per_node = 3}).run([&](const dtrain::Group& group) {
    auto model = dtrain::auto_model(net, {.sync_batchnorm = true});
    auto loader = dtrain::auto_dataloader(data, {.batch_size = 50, .shuffle = false});
    auto optimizer =
        dtrain::auto_optim(std::make_shared<torch::optim::SGD>(net->parameters(), 0.1));
    for (int epoch = 0; epoch < 5; ++epoch) {
      for (const auto& batch : loader) {
        optimizer->zero_grad();
        const auto loss = torch::cross_entropy_loss(model->forward(batch.data), batch.target);
        (loss * batch.weight).backward();
        optimizer->step();
      }
    }
    net->eval();
    const auto scores = net->forward(data.points.to(group.device())).cpu();
    dtrain::log_info("loss ", torch::cross_entropy_loss(scores, data.labels).item<double>());
  });
}
