#pragma once

#include <memory>
#include <ranges>
#include <tuple>
#include <utility>
#include <vector>

#include <torch/nn/module.h>

#include "dtrain/distributed/group.h"

namespace torch::optim {
class Optimizer;
}

namespace dtrain {
namespace detail {
class GradientReducer;
class ShardedReducer;
}  // namespace detail

struct DdpOptions {
  BufferSync broadcast_buffers = BufferSync::kForwardPass;
  /// Without it, `backward` throws an InputError that names the parameters it did not reach.
  bool find_unused_parameters = false;
  double bucket_cap_mb = 25;
  GradCompression grad_compress = GradCompression::kNone;
  /// A promise to shard the gradients before the first step, which spares the memory for whole
  /// ones.
  bool will_shard = false;
};

/// The part of DistributedDataParallel that does not depend on the module's type.
class DdpBase {
 public:
  DdpBase(const DdpBase&) = delete;
  DdpBase& operator=(const DdpBase&) = delete;

  const Group& group() const { return group_; }

  std::vector<at::Tensor> parameters() const { return module_->parameters(); }

  void train() { module_->train(); }

  /// Switches the module to evaluation and, unless that is disabled, gives every rank the buffers
  /// of rank 0. A collective; forward passes after it are not, so shards may differ in length.
  void eval();

  /// While the result lives, gradients add up on each rank without being reduced. It must cover
  /// the forward pass. The next backward pass outside it reduces their sum.
  [[nodiscard]] std::shared_ptr<void> no_sync();

  /// Reduces each gradient only to the rank that updates it; elsewhere it is left zero. Throws
  /// InputError unless `optimizer` is a ZeroOptimizer.
  void shard_gradients(const torch::optim::Optimizer& optimizer);

  /// As `shard_gradients`, but a rank keeps only its shares, which saves the memory of the rest.
  /// Parameters then have no gradient of their own: `optimizer` and `gradients` know the shares.
  /// The passes under `no_sync` are reduced too.
  void keep_only_gradient_shares(torch::optim::Optimizer& optimizer);

  /// The gradients, or the shares of them, that this rank holds.
  std::vector<at::Tensor> gradients() const;

  /// Makes ready for a new step after one that an exception cut off on every rank.
  void abandon_step();

  /// Scales the gradients down so that their joint norm is at most `limit`, and returns what it
  /// was. With sharded gradients this is a collective.
  at::Tensor clip_grad_norm(double limit);

 protected:
  DdpBase(std::shared_ptr<torch::nn::Module> module, Group group, const DdpOptions& options);
  ~DdpBase();

  void before_forward();
  void after_forward(const std::vector<at::Tensor>& outputs);

  /// Finds the tensors in a forward's result, through any nesting of tuples and ranges.
  template <class Value>
  static void collect_tensors(const Value& value, std::vector<at::Tensor>& tensors) {
    if constexpr (std::is_convertible_v<Value, at::Tensor>) {
      tensors.push_back(value);
    } else if constexpr (std::ranges::range<Value>) {
      for (const auto& item : value) collect_tensors(item, tensors);
    } else if constexpr (requires { std::tuple_size<Value>::value; }) {
      std::apply([&](const auto&... items) { (collect_tensors(items, tensors), ...); }, value);
    }
  }

 private:
  void broadcast_buffers();

  std::shared_ptr<torch::nn::Module> module_;
  Group group_;
  DdpOptions options_;
  std::shared_ptr<void> claim_;
  std::shared_ptr<detail::GradientReducer> reducer_;  // one of these two is null
  std::shared_ptr<detail::ShardedReducer> sharded_reducer_;
  bool syncs_ = true;
  bool last_forward_synced_ = true;
  bool keeps_only_shares_ = false;
};

/// PyTorch's DistributedDataParallel for a C++ module. After `backward`, each parameter's gradient
/// is the mean over the ranks; buckets of gradients are reduced while the rest are still computed.
///
/// Construction is a collective: it checks that all ranks have the same shapes, and gives them
/// the parameters and buffers of rank 0. The module must already be on `group.device()`, and not
/// be wrapped yet. Each step reuses the gradients' memory, so clone one that you want to keep.
template <class Module>
class DistributedDataParallel : public DdpBase {
 public:
  DistributedDataParallel(std::shared_ptr<Module> module, Group group,
                          const DdpOptions& options = {})
      : DdpBase(module, std::move(group), options), typed_(std::move(module)) {}

  DistributedDataParallel(const torch::nn::ModuleHolder<Module>& holder, Group group,
                          const DdpOptions& options = {})
      : DistributedDataParallel(holder.ptr(), std::move(group), options) {}

  /// With gradients enabled, every rank must follow this with one `backward`.
  template <class... Arguments>
  auto forward(Arguments&&... arguments) {
    before_forward();
    auto output = typed_->forward(std::forward<Arguments>(arguments)...);
    std::vector<at::Tensor> tensors;
    collect_tensors(output, tensors);
    after_forward(tensors);
    return output;
  }

  Module& module() const { return *typed_; }

 private:
  std::shared_ptr<Module> typed_;
};

}  // namespace dtrain
