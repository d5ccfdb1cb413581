#include <torch/nn/modules/normalization.h>

#include "dtrain/models/architectures.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

constexpr double kVitInitialDeviation = 0.02;

torch::nn::Linear add_vit_linear(torch::nn::Module& owner, const std::string& name, std::int64_t in,
                                 std::int64_t out) {
  torch::nn::Linear layer = owner.register_module(name, torch::nn::Linear(in, out));
  layer->weight.detach().normal_(0, kVitInitialDeviation);
  layer->bias.detach().zero_();
  return layer;
}

torch::nn::LayerNorm add_layer_norm(torch::nn::Module& owner, const std::string& name,
                                    std::int64_t width) {
  return owner.register_module(
      name, torch::nn::LayerNorm(torch::nn::LayerNormOptions({width}).eps(1e-6)));
}

class TransformerBlock {
 public:
  TransformerBlock(torch::nn::Module& owner, const ModelConfig& config, double drop_path)
      : heads_(config.heads),
        drop_path_(owner.register_module(
            "drop_path", std::make_shared<Dropout>(drop_path, Dropout::Unit::kSample))) {
    const std::int64_t width = config.width;
    norm1_ = add_layer_norm(owner, "norm1", width);
    const auto attention = add_container(owner, "attn");
    qkv_ = add_vit_linear(*attention, "qkv", width, 3 * width);
    projection_ = add_vit_linear(*attention, "proj", width, width);
    norm2_ = add_layer_norm(owner, "norm2", width);
    const auto mlp = add_container(owner, "mlp");
    widen_ = add_vit_linear(*mlp, "fc1", width, 4 * width);
    narrow_ = add_vit_linear(*mlp, "fc2", 4 * width, width);
  }

  at::Tensor operator()(const at::Tensor& tokens) {
    const at::Tensor x =
        tokens + drop_path_->forward(apply_linear(projection_, attend(norm1_(tokens))));
    return x +
           drop_path_->forward(apply_linear(narrow_, at::gelu(apply_linear(widen_, norm2_(x)))));
  }

 private:
  at::Tensor attend(const at::Tensor& x) {
    const auto parts = apply_linear(qkv_, x)
                           .unflatten(2, {3, heads_, x.size(2) / heads_})
                           .permute({2, 0, 3, 1, 4})
                           .unbind();
    // The fused kernels do not take an empty batch.
    const at::Tensor mixed =
        x.size(0) == 0 ? parts[2] : at::scaled_dot_product_attention(parts[0], parts[1], parts[2]);
    return mixed.transpose(1, 2).flatten(2);
  }

  std::int64_t heads_;
  std::shared_ptr<Dropout> drop_path_;
  torch::nn::LayerNorm norm1_{nullptr};
  torch::nn::Linear qkv_{nullptr};
  torch::nn::Linear projection_{nullptr};
  torch::nn::LayerNorm norm2_{nullptr};
  torch::nn::Linear widen_{nullptr};
  torch::nn::Linear narrow_{nullptr};
};

class VisionTransformer final : public Backbone {
 public:
  explicit VisionTransformer(const ModelRequest& request) {
    const ModelConfig& config = request.config;
    const auto& shape = request.sample_shape;
    const std::int64_t tokens = 1 + ((shape[1] / config.patch) * (shape[2] / config.patch));
    class_token_ = register_parameter("cls_token", at::zeros({1, 1, config.width}));
    positions_ = register_parameter("pos_embed",
                                    at::randn({1, tokens, config.width}) * kVitInitialDeviation);
    patches_ =
        add_container(*this, "patch_embed")
            ->register_module("proj", torch::nn::Conv2d(torch::nn::Conv2dOptions(
                                                            shape[0], config.width, config.patch)
                                                            .stride(config.patch)));
    const auto blocks = add_container(*this, "blocks");
    const auto last = static_cast<double>(std::max<std::int64_t>(config.depth - 1, 1));
    for (int block = 0; block < config.depth; ++block)
      blocks_.emplace_back(*add_container(*blocks, std::to_string(block)), config,
                           config.drop_path * block / last);
    norm_ = add_layer_norm(*this, "norm", config.width);
    add_output("head", config.width, request);
  }

 private:
  at::Tensor features(const at::Tensor& inputs) override {
    const at::Tensor patches = patches_(inputs).flatten(2).transpose(1, 2);
    at::Tensor x = at::cat({class_token_.expand({inputs.size(0), 1, -1}), patches}, 1) + positions_;
    for (TransformerBlock& block : blocks_) x = block(x);
    return norm_(x.select(1, 0));
  }

  at::Tensor class_token_;
  at::Tensor positions_;
  torch::nn::Conv2d patches_{nullptr};
  std::vector<TransformerBlock> blocks_;
  torch::nn::LayerNorm norm_{nullptr};
};

}  // namespace

std::shared_ptr<Classifier> make_vit(const ModelRequest& request) {
  const auto& shape = request.sample_shape;
  const std::int64_t patch = request.config.patch;
  request.require(
      shape.size() == 3 && shape[1] % patch == 0 && shape[2] % patch == 0,
      strf("a vit with patches of {}; choose a model.patch that divides the height and width",
           patch));
  return std::make_shared<VisionTransformer>(request);
}

}  // namespace dtrain::detail
