#include "dtrain/models/architectures.h"
#include "dtrain/nn/sync_batch_norm.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

/// Convolution blocks and then fully connected layers. An mlp is the case of no blocks.
class LayerStack final : public Backbone {
 public:
  explicit LayerStack(const ModelRequest& request) {
    std::vector<std::int64_t> shape = request.sample_shape;
    for (const std::int64_t channels : request.config.channels) {
      const std::size_t number = blocks_.size() + 1;
      auto conv = register_module(strf("conv{}", number), convolution(shape[0], channels, 3));
      blocks_.emplace_back(conv, register_module(strf("bn{}", number), SyncBatchNorm(channels)));
      shape = {channels, shape[1] / 2, shape[2] / 2};
    }
    std::int64_t width = c10::multiply_integers(shape);
    for (const std::int64_t next : request.config.hidden) {
      const torch::nn::Linear layer(std::exchange(width, next), next);
      hidden_.emplace_back(register_module(strf("fc{}", hidden_.size() + 1), layer));
    }
    add_output(strf("fc{}", hidden_.size() + 1), width, request);
  }

 private:
  at::Tensor features(const at::Tensor& inputs) override {
    at::Tensor x = inputs;
    for (auto& [conv, norm] : blocks_) x = norm->forward_with(conv(x), AfterNorm::kReluAndMaxPool2);
    x = x.flatten(1);
    for (auto& layer : hidden_) x = apply_linear(layer, x).relu_();
    return x;
  }

  std::vector<std::pair<torch::nn::Conv2d, SyncBatchNorm>> blocks_;
  std::vector<torch::nn::Linear> hidden_;
};

}  // namespace

std::shared_ptr<Classifier> make_layer_stack(const ModelRequest& request) {
  const auto& shape = request.sample_shape;
  const std::size_t blocks = request.config.channels.size();
  request.require(blocks == 0 || (shape.size() == 3 && blocks < 63 &&
                                  (std::min(shape[1], shape[2]) >> blocks) > 0),
                  strf("a convnet of {} blocks, each of which halves the height and width; list "
                       "fewer model.channels, or use mlp",
                       blocks));
  return std::make_shared<LayerStack>(request);
}

}  // namespace dtrain::detail
