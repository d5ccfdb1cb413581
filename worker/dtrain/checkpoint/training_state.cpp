#include "dtrain/checkpoint/training_state.h"

#include <algorithm>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/checkpoint/state_dict.h"
#include "dtrain/error.h"
#include "dtrain/optim/state.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

constexpr const char* kRanksName = "ranks";
constexpr const char* kRatesKey = "learning_rates";

void insert_under(TensorMap& all, const std::string& prefix, const TensorMap& part) {
  for (const auto& [key, tensor] : part) all[strf("{}/{}", prefix, key)] = tensor;
}

TensorMap part_under(const TensorMap& all, const std::string& name) {
  const std::string prefix = name + "/";
  TensorMap part;
  for (auto entry = all.lower_bound(prefix); entry != all.end() && entry->first.starts_with(prefix);
       ++entry)
    part[entry->first.substr(prefix.size())] = entry->second;
  return part;
}

TensorMap part_of_rank(const TensorMap& all, int rank, const std::string& name) {
  return part_under(all, strf("{}/{}/{}", kRanksName, rank, name));
}

/// The sum of the saved ranks' states on rank 0, and zeros on the others.
TensorMap regrouped(const TensorMap& all, const std::string& name, int saved_ranks, int rank) {
  TensorMap sums = part_of_rank(all, 0, name);
  for (auto& entry : sums) entry.second = at::zeros_like(entry.second);
  for (int saved = 0; rank == 0 && saved < saved_ranks; ++saved) {
    for (const auto& [key, tensor] : part_of_rank(all, saved, name)) sums.at(key).add_(tensor);
  }
  return sums;
}

TensorMap buffers_of(const torch::nn::Module& module) {
  TensorMap buffers;
  for (const auto& item : module.named_buffers()) {
    if (item->defined()) buffers[item.key()] = item->detach();
  }
  return buffers;
}

}  // namespace

void TrainingState::add(Item item) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-';
  };
  const bool is_taken =
      item.name == kRanksName || std::ranges::count(items_, item.name, &Item::name) > 0;
  if (item.name.empty() || is_taken || !std::ranges::all_of(item.name, is_plain))
    throw InputError(
        strf("cannot track {}: use a new name of letters, digits, _ and -", in_quotes(item.name)));
  items_.push_back(std::move(item));
}

void TrainingState::track(const std::string& name, torch::nn::Module& module) {
  add({name, StateScope::kShared, [&module] { return state_dict(module); },
       [&module](const TensorMap& state) { load_state_dict(module, state, "the checkpoint"); }});
  // A rank that is new keeps those of rank 0, which the item before has loaded.
  items_.push_back({name, StateScope::kPerRank, [&module] { return buffers_of(module); },
                    [&module](const TensorMap& state) {
                      for (const auto& [key, buffer] : buffers_of(module))
                        buffer.copy_(state.at(key));
                    }});
  modules_.emplace_back(name, &module);
}

void TrainingState::track(const std::string& name, torch::optim::Optimizer& optimizer) {
  optimizer_state_bytes(optimizer);  // refuses an unknown kind now, not at the first save
  const auto save = [this, &optimizer] {
    TensorMap state = optimizer_state(optimizer, parameters());
    std::vector<double> rates;
    for (const auto& group : optimizer.param_groups()) rates.push_back(group.options().get_lr());
    state[kRatesKey] = at::tensor(rates, at::kDouble);
    return state;
  };
  const auto load = [this, &optimizer](TensorMap state) {
    const at::Tensor rates = state.at(kRatesKey);
    state.erase(kRatesKey);
    if (rates.numel() != std::ssize(optimizer.param_groups()))
      throw InputError(
          strf("the saved optimizer had {}", count_of(rates.numel(), "parameter group")));
    load_optimizer_state(optimizer, parameters(), state);
    std::int64_t index = 0;
    for (auto& group : optimizer.param_groups())
      group.options().set_lr(rates[index++].item<double>());
  };
  add({name, StateScope::kShared, save, load});
}

void TrainingState::track(const std::string& name, at::Generator generator) {
  // A generator of another kind of device has a state of another size, and keeps its own.
  const std::string key = c10::DeviceTypeName(generator.device().type(), /*lower_case=*/true);
  add({name, StateScope::kPerRank,
       [generator, key]() mutable {
         const std::scoped_lock lock(generator.mutex());
         return TensorMap{{key, generator.get_state()}};
       },
       [generator, key](const TensorMap& state) mutable {
         const std::scoped_lock lock(generator.mutex());
         if (state.contains(key)) generator.set_state(state.at(key).clone());
       }});
}

TensorMap TrainingState::parameters() const {
  TensorMap all;
  for (const auto& [name, module] : modules_) {
    for (const auto& item : module->named_parameters()) {
      if (item->defined()) all[name + "." + item.key()] = item.value();
    }
  }
  return all;
}

std::string TrainingState::find_non_finite_parameter() const {
  for (const auto& [name, tensor] : parameters()) {
    // A finite sum settles it in one pass.
    if (!tensor.detach().sum().isfinite().item<bool>() && !tensor.isfinite().all().item<bool>())
      return name;
  }
  return "";
}

TensorMap TrainingState::capture(const Group& group) const {
  TensorMap all;
  TensorMap own;
  for (const Item& item : items_)
    insert_under(item.scope == StateScope::kShared ? all : own, item.name, item.save());
  const std::string packed = group.rank() == 0 ? "" : detail::SafetensorsImage(own, {}).joined();
  const std::vector<at::Tensor> received = group.gather(borrow_bytes(packed));
  if (group.rank() != 0) return {};
  insert_under(all, strf("{}/0", kRanksName), own);
  for (std::size_t rank = 1; rank < received.size(); ++rank) {
    for (const auto& [key, tensor] :
         detail::decode_safetensors(view_of(received[rank]), "a rank's state").tensors)
      all[strf("{}/{}/{}", kRanksName, rank, key)] = tensor.clone();
  }
  return all;
}

void TrainingState::restore(const Group& group, const TensorMap& saved, int saved_ranks) {
  for (const Item& item : items_) {
    try {
      if (item.scope == StateScope::kShared) {
        item.load(part_under(saved, item.name));
      } else if (item.scope == StateScope::kSummed && saved_ranks != group.size()) {
        item.load(regrouped(saved, item.name, saved_ranks, group.rank()));
      } else if (group.rank() < saved_ranks) {
        item.load(part_of_rank(saved, group.rank(), item.name));
      }
    } catch (const std::out_of_range&) {
      throw InputError(
          strf("the checkpoint has no {}, or has it in another form", in_quotes(item.name)));
    }
  }
}

}  // namespace dtrain
