#pragma once

#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include "dtrain/models/models.h"
#include "dtrain/nn/dropout.h"
#include "dtrain/nn/products.h"
#include "dtrain/tensors.h"

namespace dtrain::detail {

struct ModelRequest {
  ModelConfig config;
  std::vector<std::int64_t> sample_shape;
  std::int64_t classes = 0;
  c10::Device device = c10::kCPU;

  /// Throws InputError: "samples of the shape ... do not fit <what>".
  void require(bool fits, const std::string& what) const;
};

/// A built-in model: features, then dropout and the last layer.
class Backbone : public Classifier {
 public:
  at::Tensor forward(const at::Tensor& inputs) final;

 protected:
  virtual at::Tensor features(const at::Tensor& inputs) = 0;
  void add_output(const std::string& name, std::int64_t width, const ModelRequest& request);

 private:
  std::shared_ptr<Dropout> dropout_;
  torch::nn::Linear output_{nullptr};
};

/// Without a bias, which a BatchNorm would cancel, leaving it a gradient of pure rounding noise.
torch::nn::Conv2d convolution(std::int64_t in, std::int64_t out, std::int64_t side,
                              std::int64_t stride = 1);

/// What `layer` gives, by the fastest product.
inline at::Tensor apply_linear(const torch::nn::Linear& layer, const at::Tensor& x) {
  return affine(x, layer->weight.t(), layer->bias);
}

/// A module that only gives a name to those in it.
std::shared_ptr<torch::nn::Module> add_container(torch::nn::Module& parent,
                                                 const std::string& name);

std::shared_ptr<Classifier> make_layer_stack(const ModelRequest& request);
std::shared_ptr<Classifier> make_resnet18(const ModelRequest& request);
std::shared_ptr<Classifier> make_vit(const ModelRequest& request);
std::shared_ptr<Classifier> make_gpt(const ModelRequest& request);
std::shared_ptr<Classifier> load_torchscript(const ModelRequest& request);

/// Hugging Face's files may lack the prefix of the names, and may hold masks and the tied output.
TensorMap with_gpt_names(const TensorMap& saved, const fs::path& file);

}  // namespace dtrain::detail
