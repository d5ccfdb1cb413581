// An ordinary LibTorch program. distributed.cpp is the same on several ranks.
#include <iostream>

#include <torch/data/dataloader.h>
#include <torch/data/samplers/sequential.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include "toy.h"

int main() {
  torch::manual_seed(0);
  Points data;
  auto net = std::make_shared<Net>();

  auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
      data.map(torch::data::transforms::Stack<>()), 50);
  auto optimizer = std::make_shared<torch::optim::SGD>(net->parameters(), 0.1);
  for (int epoch = 0; epoch < 5; ++epoch) {
    for (const auto& batch : *loader) {
      optimizer->zero_grad();
      torch::cross_entropy_loss(net->forward(batch.data), batch.target).backward();
      optimizer->step();
    }
  }
  net->eval();
  const auto loss = torch::cross_entropy_loss(net->forward(data.points), data.labels);
  std::cout << "loss " << loss.item<double>() << '\n';
}
