#include "dtrain/distributed/sharded_reducer.h"

#include <algorithm>

#include <torch/csrc/autograd/variable.h>

#include "dtrain/distributed/shards.h"
#include "dtrain/error.h"

namespace dtrain::detail {

class ShardedReducer::Hook final : public torch::autograd::PostAccumulateGradHook {
 public:
  Hook(std::weak_ptr<ShardedReducer> reducer, std::size_t index)
      : reducer_(std::move(reducer)), index_(index) {}

  void operator()(const at::Tensor& /*parameter*/) override {
    if (const auto reducer = reducer_.lock()) reducer->on_gradient(index_);
  }

 private:
  std::weak_ptr<ShardedReducer> reducer_;
  std::size_t index_;
};

std::shared_ptr<ShardedReducer> ShardedReducer::make(TrainableParameters parameters, Group group,
                                                     const DdpOptions& options) {
  std::shared_ptr<ShardedReducer> reducer(
      new ShardedReducer(std::move(parameters), std::move(group), options));
  for (std::size_t index = 0; const at::Tensor& parameter : reducer->parameters_.tensors)
    torch::autograd::impl::set_post_acc_grad_hooks(parameter,
                                                   std::make_unique<Hook>(reducer, index++));
  return reducer;
}

ShardedReducer::ShardedReducer(TrainableParameters parameters, Group group,
                               const DdpOptions& options)
    : parameters_(std::move(parameters)),
      group_(std::move(group)),
      options_(options),
      shares_(parameters_.tensors.size()),
      is_used_(shares_.size()) {
  // Whole gradients wait for their bucket, so it must be a small part of all of them.
  constexpr std::int64_t kFewestBuckets = 16;
  const std::vector<at::Tensor>& wholes = parameters_.tensors;
  std::int64_t bytes = 0;
  for (const at::Tensor& whole : wholes) bytes += static_cast<std::int64_t>(whole.nbytes());
  const auto cap = std::min(static_cast<std::int64_t>(options_.bucket_cap_mb * (1 << 20)),
                            bytes / kFewestBuckets);
  for (const std::vector<std::size_t>& members :
       group_by_size({wholes.rbegin(), wholes.rend()}, cap)) {
    Bucket& bucket = buckets_.emplace_back();
    std::vector<at::Tensor> flat;
    for (const std::size_t from_the_end : members) {
      bucket.members.push_back(wholes.size() - 1 - from_the_end);
      flat.push_back(flat_view(wholes[bucket.members.back()].detach()));
    }
    bucket.row = pack_own_shares(flat, group_.rank(), group_.size()).zero_();
    std::int64_t offset = 0;
    for (std::size_t member = 0; const std::size_t index : bucket.members) {
      const at::Tensor& whole = flat[member++];
      shares_[index] =
          bucket.row.narrow(0, offset, share_of(whole, group_.rank(), group_.size()).numel())
              .variable_data();
      offset += share_length(whole.numel(), group_.size());
      index_of_[wholes[index].unsafeGetTensorImpl()] = index;
    }
  }
}

void ShardedReducer::expect_backward(bool ends_step) {
  adds_ = !std::exchange(ends_step_, ends_step);
  if (!adds_) std::ranges::fill(is_used_, 0);
  is_ready_.assign(shares_.size(), false);
  next_bucket_ = 0;
  is_expected_ = true;
}

void ShardedReducer::reset() {
  flight_ = {};
  is_expected_ = false;
  ends_step_ = true;
}

// All ranks must send the buckets in one order, whatever that of their backward passes.
void ShardedReducer::on_gradient(std::size_t index) {
  if (!is_expected_) return;
  is_ready_[index] = true;
  const auto is_ready = [this](std::size_t member) { return is_ready_[member]; };
  while (next_bucket_ < buckets_.size() &&
         std::ranges::all_of(buckets_[next_bucket_].members, is_ready))
    send(buckets_[next_bucket_++]);
}

void ShardedReducer::send(const Bucket& bucket) {
  land();
  std::vector<at::Tensor> gradients;
  for (const std::size_t index : bucket.members) {
    const at::Tensor& whole = parameters_.tensors[index];
    const at::Tensor gradient = std::exchange(whole.mutable_grad(), {});
    if (gradient.defined() && gradient.is_sparse())
      throw InputError("ZeroOptimizer cannot shard sparse gradients; make the embedding dense");
    if (gradient.defined()) is_used_[index] = 1;
    gradients.push_back(
        flat_view(gradient.defined() ? laid_out_like(whole, gradient) : at::zeros_like(whole)));
  }
  at::Tensor sent = is_packed(gradients, group_.size())
                        ? gradients[0]
                        : pack_shares(gradients, group_.size()).flatten();
  if (options_.grad_compress != GradCompression::kNone)
    sent = sent.to(type_for(options_.grad_compress)).div_(group_.size());  // a sum could overflow
  const bool is_direct = !adds_ && options_.grad_compress == GradCompression::kNone;
  flight_ = {bucket.row, sent, is_direct ? bucket.row : sent.new_empty({bucket.row.numel()})};
  flight_.work =
      group_.process_group()->getDefaultBackend()->_reduce_scatter_base(flight_.received, sent);
  if (sent.is_cpu() && flight_.work->isCompleted()) land();
}

void ShardedReducer::land() {
  const Flight flight = std::exchange(flight_, {});
  if (!flight.work) return;
  flight.work->wait();
  if (options_.grad_compress == GradCompression::kNone) flight.received.div_(group_.size());
  if (!flight.received.is_same(flight.row))
    adds_ ? flight.row.add_(flight.received) : flight.row.copy_(flight.received);
}

void ShardedReducer::finish_backward() {
  if (!std::exchange(is_expected_, false)) return;
  if (!options_.find_unused_parameters && next_bucket_ < buckets_.size())
    refuse_unused(parameters_.names, is_ready_, group_, /*were_sought=*/false);
  while (next_bucket_ < buckets_.size()) send(buckets_[next_bucket_++]);
  land();
  if (options_.find_unused_parameters && ends_step_)
    group_.all_reduce(at::from_blob(is_used_.data(), {std::ssize(is_used_)}, at::kInt),
                      Reduction::kMax);
}

at::Tensor ShardedReducer::share(const at::Tensor& parameter) const {
  const auto found = index_of_.find(parameter.unsafeGetTensorImpl());
  return found == index_of_.end() || is_used_[found->second] == 0 ? at::Tensor()
                                                                  : shares_[found->second];
}

void ShardedReducer::pad_shares() {
  for (const at::Tensor& whole : parameters_.tensors) {
    const at::Tensor own = share(whole);
    if (!own.defined() || whole.grad().defined()) continue;
    whole.mutable_grad() = at::zeros_like(whole);
    share_of(flat_view(whole.grad()), group_.rank(), group_.size()).copy_(own);
  }
}

}  // namespace dtrain::detail
