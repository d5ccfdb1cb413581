#include "dtrain/distributed/ddp.h"

#include <mutex>
#include <unordered_set>

#include <torch/csrc/autograd/engine.h>
#include <torch/nn/modules/embedding.h>
#include <torch/optim/optimizer.h>

#include "dtrain/distributed/sharded_reducer.h"
#include "dtrain/distributed/shards.h"
#include "dtrain/error.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

constexpr std::size_t kBroadcastChunkBytes = 250 << 20;

struct NamedTensors {
  std::vector<std::string> names;
  std::vector<at::Tensor> tensors;
};

/// Tied weights appear under several names, and a BatchNorm without statistics has undefined ones.
NamedTensors distinct(const torch::OrderedDict<std::string, at::Tensor>& all) {
  NamedTensors result;
  std::unordered_set<const void*> seen;
  for (const auto& item : all) {
    if (item->defined() && seen.insert(item->unsafeGetTensorImpl()).second) {
      result.names.push_back(item.key());
      result.tensors.push_back(item.value());
    }
  }
  return result;
}

std::string describe_layout(const torch::nn::Module& module) {
  std::vector<std::string> lines;
  for (const auto& [names, tensors] :
       {distinct(module.named_parameters()), distinct(module.named_buffers())}) {
    for (std::size_t i = 0; i < names.size(); ++i) {
      lines.push_back(c10::str(names[i], " ", tensors[i].sizes(), " ", tensors[i].scalar_type(),
                               tensors[i].requires_grad() ? " trainable" : ""));
    }
  }
  return join(lines, "\n");
}

// Unlike c10d's own check, this covers buffers and types, names the tensor, and fails on every
// rank rather than leaving rank 0 to wait.
void check_same_layout(const torch::nn::Module& module, const Group& group) {
  const std::string own = describe_layout(module);
  const std::string reference = group.broadcast(own);
  const int odd_rank =
      group.all_reduce(own == reference ? group.size() : group.rank(), Reduction::kMin);
  if (odd_rank == group.size()) return;

  const auto expected = split(reference, '\n');
  const auto found = split(group.broadcast(own, odd_rank), '\n');
  const auto [left, right] = std::ranges::mismatch(expected, found);
  throw InputError(strf("the model differs between ranks: rank 0 has {} where rank {} has {}",
                        left == expected.end() ? "nothing" : *left, odd_rank,
                        right == found.end() ? "nothing" : *right));
}

// variable_data() shares the memory but not the version counter, so autograd does not take the
// broadcast for a change to something that it has saved.
void broadcast_from_rank_0(const Group& group, std::vector<at::Tensor> tensors) {
  if (group.size() == 1 || tensors.empty()) return;
  for (at::Tensor& tensor : tensors) tensor = tensor.variable_data();
  c10d::broadcast_coalesced(group.process_group(), tensors, kBroadcastChunkBytes, 0);
}

std::unordered_set<const void*> sparse_weights(torch::nn::Module& module) {
  std::unordered_set<const void*> weights;
  const auto note = [&](const auto* table) {
    if (table != nullptr && table->options.sparse())
      weights.insert(table->weight.unsafeGetTensorImpl());
  };
  module.apply([&](torch::nn::Module& part) {
    note(part.as<torch::nn::Embedding>());
    note(part.as<torch::nn::EmbeddingBag>());
  });
  return weights;
}

detail::TrainableParameters trainable_parameters(torch::nn::Module& module) {
  const auto [names, all] = distinct(module.named_parameters());
  const auto sparse = sparse_weights(module);
  detail::TrainableParameters trainable;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!all[i].requires_grad()) continue;
    trainable.names.push_back(names[i]);
    trainable.tensors.push_back(all[i]);
    trainable.is_sparse.push_back(sparse.contains(all[i].unsafeGetTensorImpl()));
  }
  if (trainable.tensors.empty())
    throw InputError("DistributedDataParallel needs a module with a trainable parameter");
  return trainable;
}

/// Marks the parameters as wrapped while the result lives.
std::shared_ptr<void> claim(const detail::TrainableParameters& parameters) {
  struct Wrapped {
    std::mutex mutex;
    std::unordered_set<const void*> tensors;
  };
  static const auto kWrapped = std::make_shared<Wrapped>();
  const std::scoped_lock lock(kWrapped->mutex);
  for (std::size_t i = 0; i < parameters.tensors.size(); ++i) {
    if (!kWrapped->tensors.contains(parameters.tensors[i].unsafeGetTensorImpl())) continue;
    throw InputError(strf("{} is already wrapped in a DistributedDataParallel; wrap a model once",
                          in_quotes(parameters.names[i])));
  }
  for (const at::Tensor& tensor : parameters.tensors)
    kWrapped->tensors.insert(tensor.unsafeGetTensorImpl());
  return {nullptr, [wrapped = kWrapped, tensors = parameters.tensors](void*) {
            const std::scoped_lock releasing(wrapped->mutex);
            for (const at::Tensor& tensor : tensors)
              wrapped->tensors.erase(tensor.unsafeGetTensorImpl());
          }};
}

}  // namespace

DdpBase::DdpBase(std::shared_ptr<torch::nn::Module> module, Group group, const DdpOptions& options)
    : module_(std::move(module)), group_(std::move(group)), options_(options) {
  const detail::TrainableParameters trainable = trainable_parameters(*module_);
  claim_ = claim(trainable);
  check_same_layout(*module_, group_);
  broadcast_from_rank_0(group_, distinct(module_->named_parameters()).tensors);
  broadcast_buffers();
  if (!options_.will_shard)
    reducer_ = std::make_shared<detail::GradientReducer>(trainable, group_, options_);
}

DdpBase::~DdpBase() = default;

void DdpBase::eval() {
  module_->eval();
  broadcast_buffers();
}

std::shared_ptr<void> DdpBase::no_sync() {
  return {nullptr, [this, before = std::exchange(syncs_, false)](void*) { syncs_ = before; }};
}

void DdpBase::shard_gradients(const torch::optim::Optimizer& optimizer) {
  const auto* const zero = dynamic_cast<const detail::ShardedOptimizer*>(&optimizer);
  if (zero == nullptr || zero->group().size() != group_.size()) {
    throw InputError(
        "sharded gradients need a ZeroOptimizer on the same ranks: any other would update the "
        "weights from gradients that it does not have");
  }
  reducer_.reset();
  sharded_reducer_ = detail::ShardedReducer::make(trainable_parameters(*module_), group_, options_);
}

void DdpBase::keep_only_gradient_shares(torch::optim::Optimizer& optimizer) {
  shard_gradients(optimizer);
  keeps_only_shares_ = true;
  dynamic_cast<detail::ShardedOptimizer&>(optimizer).gradient_share =
      [weak = std::weak_ptr(sharded_reducer_)](const at::Tensor& parameter) {
        const auto reducer = weak.lock();
        return reducer ? reducer->share(parameter) : at::Tensor();
      };
}

std::vector<at::Tensor> DdpBase::gradients() const {
  std::vector<at::Tensor> held;
  for (const at::Tensor& parameter : distinct(module_->named_parameters()).tensors) {
    const at::Tensor gradient =
        keeps_only_shares_ ? sharded_reducer_->share(parameter) : parameter.grad();
    if (gradient.defined() && gradient.numel() > 0) held.push_back(gradient);
  }
  return held;
}

void DdpBase::abandon_step() { reducer_ ? reducer_->reset_state() : sharded_reducer_->reset(); }

at::Tensor DdpBase::clip_grad_norm(double limit) {
  const at::NoGradGuard no_grad;
  const std::vector<at::Tensor> held = gradients();
  const at::Tensor squares = at::zeros({}, at::TensorOptions(group_.device()).dtype(at::kDouble));
  // On a GPU the cost is that of starting each kernel, and these operators take all tensors at
  // once.
  const bool at_once =
      !held.empty() && !squares.is_cpu() && std::ranges::none_of(held, &at::Tensor::is_sparse);
  if (at_once) squares.add_(at::stack(at::_foreach_norm(held)).to(at::kDouble).square().sum());
  for (const at::Tensor& gradient : at_once ? at::TensorList() : held)
    squares.add_((gradient.is_sparse() ? gradient.coalesce().values() : gradient).square().sum());
  if (sharded_reducer_) group_.all_reduce(squares);
  at::Tensor norm = squares.sqrt();
  const at::Tensor factor = (limit / (norm + 1e-6)).clamp_max(1);
  if (at_once) at::_foreach_mul_(held, factor.to(held[0].scalar_type()));
  for (const at::Tensor& gradient : at_once ? at::TensorList() : held) gradient.mul_(factor);
  return norm;
}

void DdpBase::before_forward() {
  if (!at::GradMode::is_enabled()) return report_alive();
  report_phase(Phase::kForward);
  if (!reducer_ && !sharded_reducer_)
    throw InputError("will_shard is set, so call keep_only_gradient_shares before the first step");
  if (syncs_ && reducer_) reducer_->prepare_for_forward();
  if (std::exchange(last_forward_synced_, syncs_) &&
      options_.broadcast_buffers == BufferSync::kForwardPass) {
    broadcast_buffers();
  }
}

void DdpBase::after_forward(const std::vector<at::Tensor>& outputs) {
  if (!at::GradMode::is_enabled()) return;
  report_phase(Phase::kBackward);
  if (!syncs_ && !keeps_only_shares_) return;
  reducer_ ? reducer_->expect_backward(outputs) : sharded_reducer_->expect_backward(syncs_);
  // Python's DDP complains only at the next forward pass, after a step on unreduced gradients.
  const auto check = [plain = std::weak_ptr(reducer_), sharded = std::weak_ptr(sharded_reducer_),
                      pads = !keeps_only_shares_] {
    if (const auto reducer = plain.lock()) reducer->check_all_were_used();
    if (const auto reducer = sharded.lock()) {
      reducer->finish_backward();
      if (pads) reducer->pad_shares();
    }
  };
  for (const at::Tensor& output : outputs) {
    if (!output.defined() || !output.grad_fn()) continue;
    output.register_hook([check](const at::Tensor&) {
      torch::autograd::Engine::get_default_engine().queue_callback(check);
    });
  }
}

void DdpBase::broadcast_buffers() {
  if (options_.broadcast_buffers == BufferSync::kDisabled) return;
  broadcast_from_rank_0(group_, distinct(module_->named_buffers()).tensors);
}

}  // namespace dtrain
