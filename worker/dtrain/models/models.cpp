#include "dtrain/models/models.h"

#include <c10/util/accumulate.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

namespace nn = torch::nn;

/// Convolution blocks and then fully connected layers. An mlp is the case of no blocks.
class LayerStack final : public Classifier {
 public:
  LayerStack(const ModelConfig& config, std::vector<std::int64_t> shape, std::int64_t classes)
      : dropout_(config.dropout) {
    for (const std::int64_t channels : config.channels) {
      add_block(shape[0], channels);
      shape = {channels, shape[1] / 2, shape[2] / 2};
    }
    std::int64_t width = c10::multiply_integers(shape);
    for (const std::int64_t next : config.hidden) {
      hidden_.push_back(add_linear(std::exchange(width, next), next));
    }
    output_ = add_linear(width, classes);
  }

  at::Tensor forward(const at::Tensor& inputs) override {
    at::Tensor x = inputs;
    for (auto& [conv, norm] : blocks_) x = at::max_pool2d(norm(conv(x)).relu_(), 2);
    x = x.flatten(1);
    for (auto& layer : hidden_) x = layer(x).relu_();
    return output_(at::dropout(x, dropout_, is_training()));
  }

 private:
  void add_block(std::int64_t in, std::int64_t out) {
    const std::size_t number = blocks_.size() + 1;
    // BatchNorm would cancel a bias, leaving it a gradient of pure rounding noise.
    const auto options = nn::Conv2dOptions(in, out, 3).padding(1).bias(false);
    auto conv = register_module(strf("conv{}", number), nn::Conv2d(options));
    auto norm = register_module(strf("bn{}", number), nn::BatchNorm2d(out));
    blocks_.emplace_back(conv, norm);
  }

  nn::Linear add_linear(std::int64_t in, std::int64_t out) {
    return register_module(strf("fc{}", hidden_.size() + 1), nn::Linear(in, out));
  }

  std::vector<std::pair<nn::Conv2d, nn::BatchNorm2d>> blocks_;
  std::vector<nn::Linear> hidden_;
  nn::Linear output_{nullptr};
  double dropout_;
};

void check_fits_blocks(const std::vector<std::int64_t>& shape, std::size_t blocks) {
  if (blocks == 0) return;
  if (shape.size() != 3 || blocks > 62 || (std::min(shape[1], shape[2]) >> blocks) == 0) {
    throw InputError(c10::str("samples of the shape ", at::IntArrayRef(shape),
                              " do not fit a convnet of ", blocks,
                              " blocks, each of which halves the height and width; list "
                              "fewer model.channels, or use mlp"));
  }
}

}  // namespace

std::shared_ptr<Classifier> make_model(const ModelConfig& config,
                                       const std::vector<std::int64_t>& sample_shape,
                                       std::int64_t classes) {
  const ModelConfig complete = with_default_widths(config);
  check_fits_blocks(sample_shape, complete.channels.size());
  return std::make_shared<LayerStack>(complete, sample_shape, classes);
}

}  // namespace dtrain
