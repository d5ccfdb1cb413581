#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include "dtrain/config/config.h"

namespace dtrain {

/// A network from a batch of samples to a batch of class scores. It accepts an empty batch.
class Classifier : public torch::nn::Module {
 public:
  virtual at::Tensor forward(const at::Tensor& inputs) = 0;

  /// A frozen BatchNorm stays in evaluation mode, so that its statistics are frozen too.
  void train(bool on = true) override;

  /// The names of those.
  std::vector<std::string> frozen_norms;
  /// The name of the layer that gives the scores; empty if there is none, or it is not known.
  std::string output_layer;
  /// The width of what that layer takes, or would take.
  std::int64_t feature_width = 0;
};

/// Builds the configured model, with the initialisation and the names that it has in PyTorch
/// (docs/cpp/models.md), loads `config.weights` and applies `config.freeze`. With 0 `classes` it
/// has no last layer, and gives features. Throws InputError if the samples or the weights do not
/// fit it.
std::shared_ptr<Classifier> make_model(const ModelConfig& config,
                                       const std::vector<std::int64_t>& sample_shape,
                                       std::int64_t classes, c10::Device device = c10::kCPU);

}  // namespace dtrain
