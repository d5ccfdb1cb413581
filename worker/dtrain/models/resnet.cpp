#include <torch/nn/init.h>

#include "dtrain/models/architectures.h"
#include "dtrain/nn/sync_batch_norm.h"
#include "dtrain/nn/winograd.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

// Small images shrink to one pixel in the last stage, where most of a kernel would only ever meet
// the padding. The part that meets the image is a matrix product, at a ninth of the cost.
at::Tensor convolve(torch::nn::Conv2d& conv, const at::Tensor& x) {
  if (conv->options.stride()->at(0) == 1 && suits_winograd(x, conv->weight))
    return winograd_convolution(x, conv->weight);
  const std::int64_t side = conv->weight.size(2);
  const std::int64_t reach = std::min((side / 2) + 1, conv->options.stride()->at(0));
  if (x.size(2) > reach || x.size(3) > reach) return conv(x);
  const at::Tensor window = conv->weight.permute({0, 2, 3, 1})
                                .narrow(1, side / 2, x.size(2))
                                .narrow(2, side / 2, x.size(3));
  return at::linear(x.permute({0, 2, 3, 1}).flatten(1), window.flatten(1))
      .unflatten(1, {1, 1, window.size(0)})
      .permute({0, 3, 1, 2});
}

/// A convolution and its BatchNorm, which belong to `owner` under the two names.
class NormedConvolution {
 public:
  NormedConvolution(torch::nn::Module& owner, const std::string& conv_name,
                    const std::string& norm_name, const torch::nn::Conv2d& conv)
      : conv_(owner.register_module(conv_name, conv)),
        norm_(owner.register_module(norm_name, SyncBatchNorm(conv->options.out_channels()))) {
    torch::nn::init::kaiming_normal_(conv_->weight, 0, torch::kFanOut, torch::kReLU);
  }

  at::Tensor operator()(const at::Tensor& x, AfterNorm after = AfterNorm::kNothing) {
    return norm_->forward_with(convolve(conv_, x), after);
  }

 private:
  torch::nn::Conv2d conv_;
  SyncBatchNorm norm_;
};

class BasicBlock {
 public:
  BasicBlock(torch::nn::Module& owner, std::int64_t in, std::int64_t out)
      : first_(owner, "conv1", "bn1", convolution(in, out, 3, out / in)),
        second_(owner, "conv2", "bn2", convolution(out, out, 3)) {
    if (in != out)
      shortcut_.emplace(*add_container(owner, "downsample"), "0", "1", convolution(in, out, 1, 2));
  }

  at::Tensor operator()(const at::Tensor& x) {
    const at::Tensor branch = second_(first_(x, AfterNorm::kRelu));
    return (branch + (shortcut_ ? (*shortcut_)(x) : x)).relu_();
  }

 private:
  NormedConvolution first_;
  NormedConvolution second_;
  std::optional<NormedConvolution> shortcut_;
};

class Resnet18 final : public Backbone {
 public:
  explicit Resnet18(const ModelRequest& request)
      : stem_(*this, "conv1", "bn1", convolution(request.sample_shape[0], 64, 7, 2)) {
    std::int64_t width = 64;
    for (int stage = 0; stage < 4; ++stage) {
      const auto layer = add_container(*this, strf("layer{}", stage + 1));
      for (const char* const name : {"0", "1"})
        blocks_.emplace_back(*add_container(*layer, name), std::exchange(width, 64 << stage),
                             64 << stage);
    }
    add_output("fc", width, request);
  }

 private:
  at::Tensor features(const at::Tensor& inputs) override {
    at::Tensor x = at::max_pool2d(stem_(inputs, AfterNorm::kRelu), 3, 2, 1);
    for (BasicBlock& block : blocks_) x = block(x);
    return x.mean({2, 3});
  }

  NormedConvolution stem_;
  std::vector<BasicBlock> blocks_;
};

}  // namespace

std::shared_ptr<Classifier> make_resnet18(const ModelRequest& request) {
  request.require(request.sample_shape.size() == 3, "resnet18, which takes images; use mlp");
  return std::make_shared<Resnet18>(request);
}

}  // namespace dtrain::detail
