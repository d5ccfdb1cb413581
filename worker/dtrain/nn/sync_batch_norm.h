#pragma once

#include <optional>

#include <torch/nn/module.h>
#include <torch/nn/options/batchnorm.h>

#include "dtrain/nn/batch_norm.h"

namespace dtrain {

/// BatchNorm over the batches of all ranks of a group together, on the CPU or a GPU, for inputs of
/// two or more dimensions. Shards may be uneven or empty. Its parameters and buffers are those of
/// BatchNorm; without a group, that is what it is.
///
/// In training its forward and backward passes are collectives.
class SyncBatchNormImpl : public torch::nn::Module {
 public:
  explicit SyncBatchNormImpl(const torch::nn::BatchNormOptions& settings,
                             std::optional<Group> ranks = std::nullopt);

  at::Tensor forward(const at::Tensor& input) { return forward_with(input, AfterNorm::kNothing); }
  at::Tensor forward_with(const at::Tensor& input, AfterNorm after);

  torch::nn::BatchNormOptions options;
  std::optional<Group> group;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  at::Tensor num_batches_tracked;
};

TORCH_MODULE(SyncBatchNorm);

/// Makes every BatchNorm in `model` work as a SyncBatchNorm over `group`, in place and without
/// changing its type. Returns how many there are.
///
/// LibTorch's own BatchNorm modules still refuse a shard with exactly one value per channel.
int convert_sync_batchnorm(torch::nn::Module& model, const Group& group = world());

/// The ranks that share statistics: `size` consecutive ones, all of them for 0, or those of each
/// node for -1. A collective.
Group sync_batchnorm_group(const Group& group, std::int64_t size);

}  // namespace dtrain
