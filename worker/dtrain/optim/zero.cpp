#include "dtrain/optim/zero.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "dtrain/distributed/shards.h"
#include "dtrain/error.h"

namespace dtrain {

ZeroOptimizer::ZeroOptimizer(std::shared_ptr<torch::optim::Optimizer> inner, Group group)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>{}, inner->defaults().clone()),
      inner_(std::move(inner)),
      group_(std::move(group)) {
  if (!inner_->state().empty() || dynamic_cast<ZeroOptimizer*>(inner_.get()) != nullptr)
    throw InputError("ZeroOptimizer needs a new optimizer: not sharded already, and without state");
  for (auto& parameters : inner_->param_groups()) {
    param_groups_.push_back(parameters);
    for (at::Tensor& parameter : parameters.params())
      parameter = at::empty({0}, parameter.options());
  }
  hand_shares_to_inner();
}

// Done at every step, because a parameter's memory changes when its model moves.
void ZeroOptimizer::hand_shares_to_inner() {
  if (param_groups_.size() != inner_->param_groups().size())
    throw InputError(
        "add all parameter groups to an optimizer before it goes into a ZeroOptimizer");
  const auto own_share = [this](const at::Tensor& whole) {
    return detail::share_of(flat_view(whole.detach()), group_.rank(), group_.size())
        .variable_data();
  };
  auto inner_group = inner_->param_groups().begin();
  for (const auto& parameters : param_groups_) {
    inner_group->set_options(parameters.options().clone());
    auto share = (inner_group++)->params().begin();
    for (const at::Tensor& whole : parameters.params()) {
      const at::Tensor& gradient = whole.grad();
      if (gradient.defined() && gradient.is_sparse())
        throw InputError("ZeroOptimizer cannot shard sparse gradients; make the embedding dense");
      share->set_data(own_share(whole));
      at::Tensor& own = (share++)->mutable_grad();
      own = gradient_share ? gradient_share(whole) : at::Tensor();
      if (gradient.defined()) own = own_share(laid_out_like(whole, gradient));
    }
  }
}

void ZeroOptimizer::exchange_weights() {
  // Larger tensors go alone, which mostly spares them a copy. A call costs least in shared memory.
  const std::int64_t most_packed_bytes =
      group_.backend_name() == "shared memory" ? 64 << 10 : 8 << 20;
  std::vector<at::Tensor> trained;
  for (const auto& parameters : param_groups_) {
    for (const at::Tensor& whole : parameters.params()) {
      if (whole.requires_grad()) trained.push_back(flat_view(whole.detach()));
    }
  }
  for (const std::vector<std::size_t>& members :
       detail::group_by_size(trained, most_packed_bytes)) {
    std::vector<at::Tensor> wholes;
    wholes.reserve(members.size());
    for (const std::size_t index : members) wholes.push_back(trained[index]);
    const bool is_in_place = detail::is_packed(wholes, group_.size());
    at::Tensor own = is_in_place ? detail::share_of(wholes[0], group_.rank(), group_.size())
                                 : detail::pack_own_shares(wholes, group_.rank(), group_.size());
    at::Tensor all = is_in_place ? wholes[0] : own.new_empty({group_.size() * own.numel()});
    group_.process_group()->getDefaultBackend()->_allgather_base(all, own)->wait();
    if (!is_in_place) detail::unpack_shares(all.view({group_.size(), own.numel()}), wholes);
  }
}

at::Tensor ZeroOptimizer::step(LossClosure closure) {
  at::Tensor loss = closure ? closure() : at::Tensor();
  const at::NoGradGuard no_grad;
  hand_shares_to_inner();
  inner_->step();
  exchange_weights();
  return loss;
}

}  // namespace dtrain
