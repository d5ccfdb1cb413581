// GPT-2, with the names and layout of Hugging Face's GPT2LMHeadModel.
#include <cmath>

#include <torch/nn/modules/normalization.h>

#include "dtrain/formats/array.h"
#include "dtrain/models/architectures.h"
#include "dtrain/nn/products.h"
#include "dtrain/nn/transformer.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

constexpr double kGptInitialDeviation = 0.02;
constexpr std::string_view kGptPrefix = "transformer.";

at::Tensor add_weight(torch::nn::Module& owner, std::int64_t rows, std::int64_t columns,
                      double deviation = kGptInitialDeviation) {
  return owner.register_parameter("weight", at::empty({rows, columns}).normal_(0, deviation));
}

/// A linear layer whose weight is [in, out].
struct Projection {
  Projection(torch::nn::Module& owner, std::int64_t in, std::int64_t out,
             double deviation = kGptInitialDeviation)
      : weight(add_weight(owner, in, out, deviation)),
        bias(owner.register_parameter("bias", at::zeros({out}))) {}

  at::Tensor operator()(const at::Tensor& x) const { return affine(x, weight, bias); }

  at::Tensor weight;
  at::Tensor bias;
};

class GptBlock {
 public:
  GptBlock(torch::nn::Module& owner, const ModelConfig& config, std::shared_ptr<Dropout> dropout)
      : heads_(config.heads), dropout_(std::move(dropout)) {
    const std::int64_t width = config.width;
    // The residual stream sums two branches for each block, and should not grow with their number.
    const double small = kGptInitialDeviation / std::sqrt(2 * config.depth);
    norm1_ =
        owner.register_module("ln_1", torch::nn::LayerNorm(torch::nn::LayerNormOptions({width})));
    const auto attention = add_container(owner, "attn");
    qkv_.emplace(*add_container(*attention, "c_attn"), width, 3 * width);
    mix_.emplace(*add_container(*attention, "c_proj"), width, width, small);
    norm2_ =
        owner.register_module("ln_2", torch::nn::LayerNorm(torch::nn::LayerNormOptions({width})));
    const auto mlp = add_container(owner, "mlp");
    widen_.emplace(*add_container(*mlp, "c_fc"), width, 4 * width);
    narrow_.emplace(*add_container(*mlp, "c_proj"), 4 * width, width, small);
  }

  at::Tensor operator()(const at::Tensor& tokens) {
    const at::Tensor x =
        tokens + dropout_->forward((*mix_)(causal_attention((*qkv_)(norm1_(tokens)), heads_)));
    return x + dropout_->forward((*narrow_)(tanh_gelu((*widen_)(norm2_(x)))));
  }

 private:
  std::int64_t heads_;
  std::shared_ptr<Dropout> dropout_;
  torch::nn::LayerNorm norm1_{nullptr};
  std::optional<Projection> qkv_;
  std::optional<Projection> mix_;
  torch::nn::LayerNorm norm2_{nullptr};
  std::optional<Projection> widen_;
  std::optional<Projection> narrow_;
};

class Gpt final : public Classifier {
 public:
  explicit Gpt(const ModelRequest& request) {
    const ModelConfig& config = request.config;
    feature_width = config.width;
    const auto body = add_container(*this, "transformer");
    tokens_ = add_weight(*add_container(*body, "wte"), request.classes, config.width);
    positions_ = add_weight(*add_container(*body, "wpe"),
                            config.positions.value_or(request.sample_shape[0]), config.width);
    dropout_ = body->register_module("drop", std::make_shared<Dropout>(config.dropout));
    const auto blocks = add_container(*body, "h");
    for (int block = 0; block < config.depth; ++block)
      blocks_.emplace_back(*add_container(*blocks, std::to_string(block)), config, dropout_);
    norm_ = body->register_module(
        "ln_f", torch::nn::LayerNorm(torch::nn::LayerNormOptions({config.width})));
  }

  /// From [samples, length] tokens to the [samples, length, vocabulary] scores of the next ones.
  at::Tensor forward(const at::Tensor& inputs) override {
    at::Tensor x =
        dropout_->forward(at::embedding(tokens_, inputs) + positions_.narrow(0, 0, inputs.size(1)));
    for (GptBlock& block : blocks_) x = block(x);
    return affine(norm_(x), tokens_.t());
  }

 private:
  at::Tensor tokens_;
  at::Tensor positions_;
  std::shared_ptr<Dropout> dropout_;
  std::vector<GptBlock> blocks_;
  torch::nn::LayerNorm norm_{nullptr};
};

}  // namespace

std::shared_ptr<Classifier> make_gpt(const ModelRequest& request) {
  const auto& shape = request.sample_shape;
  request.require(shape.size() == 1 && request.classes > 0 &&
                      shape[0] <= request.config.positions.value_or(shape[0]),
                  "a gpt, which takes a row of at most model.positions tokens");
  return std::make_shared<Gpt>(request);
}

TensorMap with_gpt_names(const TensorMap& saved, const fs::path& file) {
  TensorMap named;
  for (const auto& [name, tensor] : saved) {
    const bool is_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    if (!is_mask && name != "lm_head.weight")
      named[name.starts_with(kGptPrefix) ? name : strf("{}{}", kGptPrefix, name)] = tensor;
  }
  if (const auto head = saved.find("lm_head.weight"); head != saved.end()) {
    if (!named.try_emplace(strf("{}wte.weight", kGptPrefix), head->second)
             .first->second.equal(head->second))
      formats::refuse(file, "has an lm_head of its own, but a gpt's is its token embedding");
  }
  return named;
}

}  // namespace dtrain::detail
