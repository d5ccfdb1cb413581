#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <torch/nn/module.h>

#include "dtrain/config/config.h"

namespace dtrain {

/// A network from a batch of samples to a batch of class scores. It accepts an empty batch.
class Classifier : public torch::nn::Module {
 public:
  virtual at::Tensor forward(const at::Tensor& inputs) = 0;
};

/// Builds the configured model with PyTorch's default initialisation. Its layers are named
/// conv1, bn1, conv2, ... and fc1, fc2, .... Throws InputError if the samples do not fit it.
std::shared_ptr<Classifier> make_model(const ModelConfig& config,
                                       const std::vector<std::int64_t>& sample_shape,
                                       std::int64_t classes);

}  // namespace dtrain
