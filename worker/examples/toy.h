#pragma once

// A model and a data set in plain LibTorch, which know nothing of dtrain.
#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/transforms/stack.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

struct Net : torch::nn::Module {
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(2, 32));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(32));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(32, 2));

  torch::Tensor forward(const torch::Tensor& points) { return output(norm(hidden(points)).relu()); }
};

/// Points in the plane. The class says whether one lies inside a circle.
struct Points : torch::data::datasets::Dataset<Points> {
  torch::Tensor points = torch::randn({1000, 2});
  torch::Tensor labels = points.norm(2, 1).lt(1.2).to(torch::kLong);

  torch::data::Example<> get(std::size_t index) override {
    const auto row = static_cast<std::int64_t>(index);
    return {points[row], labels[row]};
  }

  std::optional<std::size_t> size() const override { return points.size(0); }
};
