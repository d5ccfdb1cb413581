#include "dtrain/optim/state.h"

#include <unordered_map>

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include "dtrain/distributed/shards.h"
#include "dtrain/error.h"
#include "dtrain/optim/zero.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

namespace optim = torch::optim;

/// The members of one parameter's state.
struct StateFields {
  std::map<std::string, at::Tensor*> tensors;
  std::int64_t* step = nullptr;
  const detail::StepCounter* counter = nullptr;
};

template <class State>
StateFields adam_fields(State& state) {
  return {{{"exp_avg", &state.exp_avg()},
           {"exp_avg_sq", &state.exp_avg_sq()},
           {"max_exp_avg_sq", &state.max_exp_avg_sq()}},
          &state.step(),
          dynamic_cast<detail::StepCounter*>(&state)};
}

StateFields fields_of(optim::OptimizerParamState& state) {
  if (auto* const adam = dynamic_cast<optim::AdamParamState*>(&state)) return adam_fields(*adam);
  if (auto* const adamw = dynamic_cast<optim::AdamWParamState*>(&state)) return adam_fields(*adamw);
  return {{{"momentum_buffer", &dynamic_cast<optim::SGDParamState&>(state).momentum_buffer()}}};
}

/// An optimizer's parameters, each with the tensor whose state stands for it on this rank.
class Holdings {
 public:
  struct Item {
    at::Tensor whole;
    at::Tensor held;
  };

  explicit Holdings(optim::Optimizer& optimizer)
      : zero_(dynamic_cast<ZeroOptimizer*>(&optimizer)),
        holder_(zero_ != nullptr ? zero_->inner() : optimizer) {
    new_state();  // refuses an unknown optimizer before it has any state
    auto held_group = holder_.param_groups().begin();
    for (const auto& group : optimizer.param_groups()) {
      auto held = (held_group++)->params().begin();
      for (const at::Tensor& whole : group.params()) items_.push_back({whole, *held++});
    }
  }

  const std::vector<Item>& items() const { return items_; }

  /// `values` as what they are to the whole parameter.
  detail::TensorPart as_part(const Item& item, at::Tensor values) const {
    if (zero_ == nullptr) return {std::move(values)};
    const Group& group = zero_->group();
    const std::int64_t elements = item.whole.numel();
    return {std::move(values), item.whole,
            std::min(group.rank() * detail::share_length(elements, group.size()), elements)};
  }

  at::Tensor new_tensor(const Item& item) const {
    if (zero_ == nullptr) return at::empty_like(item.whole);
    const Group& group = zero_->group();
    return at::empty_like(detail::share_of(flat_view(item.whole), group.rank(), group.size()));
  }

  /// Without those that it does not have.
  StateFields fields(const Item& item) const {
    const auto found = holder_.state().find(item.held.unsafeGetTensorImpl());
    if (found == holder_.state().end()) return {};
    StateFields all = fields_of(*found->second);
    std::erase_if(all.tensors, [](const auto& field) { return !field.second->defined(); });
    return all;
  }

  std::unique_ptr<optim::OptimizerParamState> new_state() const {
    if (dynamic_cast<optim::SGD*>(&holder_) != nullptr)
      return std::make_unique<optim::SGDParamState>();
    if (dynamic_cast<optim::Adam*>(&holder_) != nullptr)
      return std::make_unique<optim::AdamParamState>();
    if (dynamic_cast<optim::AdamW*>(&holder_) != nullptr)
      return std::make_unique<optim::AdamWParamState>();
    throw InputError("only the state of SGD, Adam and AdamW can be saved by parameter name");
  }

  void set(const Item& item, std::unique_ptr<optim::OptimizerParamState> state) const {
    holder_.state().erase(item.held.unsafeGetTensorImpl());
    if (state) holder_.state()[item.held.unsafeGetTensorImpl()] = std::move(state);
  }

 private:
  ZeroOptimizer* zero_;
  optim::Optimizer& holder_;
  std::vector<Item> items_;
};

class ParameterNames {
 public:
  explicit ParameterNames(const TensorMap& parameters) {
    for (const auto& [name, tensor] : parameters)
      names_.emplace(tensor.unsafeGetTensorImpl(), name);
  }

  std::string key(const at::Tensor& parameter, std::string_view field) const {
    const auto found = names_.find(parameter.unsafeGetTensorImpl());
    if (found != names_.end()) return strf("{}.{}", found->second, field);
    throw InputError(c10::str("the optimizer has a parameter of the shape ", parameter.sizes(),
                              " without a name; track the module that owns it as well"));
  }

 private:
  std::unordered_map<const void*, std::string> names_;
};

}  // namespace

std::map<std::string, detail::TensorPart> detail::held_optimizer_state(
    optim::Optimizer& optimizer, const TensorMap& parameters) {
  const Holdings holdings(optimizer);
  const ParameterNames names(parameters);
  std::map<std::string, TensorPart> state;
  for (const auto& item : holdings.items()) {
    const auto [tensors, step, counter] = holdings.fields(item);
    if (counter != nullptr) *step = counter->steps.item<std::int64_t>();
    if (step != nullptr)
      state[names.key(item.whole, "step")] = {at::scalar_tensor(*step, at::kLong)};
    for (const auto& [field, tensor] : tensors)
      state[names.key(item.whole, field)] = holdings.as_part(item, *tensor);
  }
  return state;
}

std::vector<at::Tensor> detail::optimizer_tensors(optim::Optimizer& optimizer) {
  const Holdings holdings(optimizer);
  std::vector<at::Tensor> all;
  for (const auto& item : holdings.items()) {
    const StateFields fields = holdings.fields(item);
    for (const auto& field : fields.tensors) all.push_back(*field.second);
    if (fields.counter != nullptr) all.push_back(fields.counter->steps);
  }
  return all;
}

TensorMap optimizer_state(optim::Optimizer& optimizer, const TensorMap& parameters) {
  TensorMap state;
  for (const auto& [key, part] : detail::held_optimizer_state(optimizer, parameters)) {
    if (part.whole.defined())
      throw InputError("no rank has all of a ZeroOptimizer's state; track it in a Checkpointer");
    state[key] = part.values;
  }
  return state;
}

void detail::fill_optimizer_state(
    optim::Optimizer& optimizer, const TensorMap& parameters, const TensorShapes& saved,
    const std::function<void(const std::string& key, const TensorPart&)>& fill) {
  const at::NoGradGuard no_grad;
  const Holdings holdings(optimizer);
  const ParameterNames names(parameters);
  std::size_t used = 0;
  for (const auto& item : holdings.items()) {
    const std::size_t used_before = used;
    const StateFields old = holdings.fields(item);
    auto restored = holdings.new_state();
    const auto [tensors, step, counter] = fields_of(*restored);
    if (const std::string key = names.key(item.whole, "step");
        step != nullptr && saved.contains(key)) {
      fill(key, {at::from_blob(step, {}, at::kLong)});
      ++used;
    }
    for (const auto& [field, tensor] : tensors) {
      const std::string key = names.key(item.whole, field);
      if (!saved.contains(key)) continue;
      // Tensors that exist are filled where they are, so that restoring takes no further memory.
      *tensor = old.tensors.contains(field) ? *old.tensors.at(field) : holdings.new_tensor(item);
      fill(key, holdings.as_part(item, *tensor));
      ++used;
    }
    holdings.set(item, used > used_before ? std::move(restored) : nullptr);
  }
  if (used < saved.size())
    throw InputError("the saved optimizer state is of another optimizer, or of other parameters");
}

void detail::copy_part(const at::Tensor& whole, const TensorPart& into) {
  into.values.copy_(
      into.whole.defined()
          ? flat_view(laid_out_like(into.whole, whole)).narrow(0, into.first, into.values.numel())
          : whole);
}

void load_optimizer_state(optim::Optimizer& optimizer, const TensorMap& parameters,
                          const TensorMap& state) {
  detail::fill_optimizer_state(
      optimizer, parameters, detail::shapes_of(state),
      [&](const std::string& key, const auto& part) { detail::copy_part(state.at(key), part); });
}

std::int64_t optimizer_state_bytes(optim::Optimizer& optimizer) {
  const Holdings holdings(optimizer);
  std::size_t bytes = 0;
  for (const auto& item : holdings.items()) {
    for (const auto& field : holdings.fields(item).tensors)
      bytes += field.second->storage().nbytes();
  }
  return static_cast<std::int64_t>(bytes);
}

}  // namespace dtrain
