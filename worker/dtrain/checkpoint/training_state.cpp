#include "dtrain/checkpoint/training_state.h"

#include <algorithm>

#include "dtrain/checkpoint/saved_state.h"
#include "dtrain/checkpoint/state_dict.h"
#include "dtrain/error.h"
#include "dtrain/optim/state.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

using detail::HeldTensor;
using Holders = HeldTensor::Holders;

constexpr const char* kRanksName = "ranks";
constexpr const char* kRatesKey = "learning_rates";

std::string folder_of_rank(int rank, const std::string& name) {
  return strf("{}/{}/{}", kRanksName, rank, name);
}

/// The sum of the saved ranks' states on rank 0, and zeros on the others.
TensorMap regrouped(detail::SavedState& saved, const std::string& name, int saved_ranks, int rank) {
  TensorMap sums = saved.get_all(folder_of_rank(0, name));
  for (auto& entry : sums) entry.second = at::zeros_like(entry.second);
  for (int other = 0; rank == 0 && other < saved_ranks; ++other) {
    for (const auto& [key, tensor] : saved.get_all(folder_of_rank(other, name)))
      sums.at(key).add_(tensor);
  }
  return sums;
}

at::Tensor learning_rates(torch::optim::Optimizer& optimizer) {
  std::vector<double> rates;
  for (const auto& group : optimizer.param_groups()) rates.push_back(group.options().get_lr());
  return at::tensor(rates, at::kDouble);
}

void set_learning_rates(torch::optim::Optimizer& optimizer, const at::Tensor& rates) {
  if (rates.numel() != std::ssize(optimizer.param_groups()))
    throw InputError(
        strf("the saved optimizer had {}", count_of(rates.numel(), "parameter group")));
  std::int64_t index = 0;
  for (auto& group : optimizer.param_groups())
    group.options().set_lr(rates[index++].item<double>());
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
  const auto held = [&module] {
    std::vector<HeldTensor> tensors;
    for (const auto& item : module.named_parameters()) {
      if (item->defined())
        tensors.push_back(
            {item.key(), {item.value()}, Holders::kAllAlike, /*must_be_finite=*/true});
    }
    for (const auto& [key, buffer] : buffers_of(module))
      tensors.push_back({key, {buffer}, Holders::kFirstCounts});
    return tensors;
  };
  const auto load_in_place = [&module, name](detail::SavedState& saved) {
    const TensorMap own = state_dict(module);
    const detail::TensorShapes shapes = saved.shapes_in(name);
    detail::check_fit(own, shapes, "the checkpoint");
    for (const auto& entry : shapes)
      saved.read(strf("{}/{}", name, entry.first), {own.at(entry.first)});
  };
  add({name, StateScope::kShared, {}, {}, held, load_in_place});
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
  const auto held = [this, &optimizer] {
    std::vector<HeldTensor> tensors{
        {kRatesKey, {learning_rates(optimizer)}, Holders::kFirstCounts}};
    for (const auto& [key, part] : detail::held_optimizer_state(optimizer, parameters()))
      tensors.push_back(
          {key, part, part.whole.defined() ? Holders::kThisRank : Holders::kAllAlike});
    return tensors;
  };
  const auto load_in_place = [this, &optimizer, name](detail::SavedState& saved) {
    set_learning_rates(optimizer, saved.get(strf("{}/{}", name, kRatesKey)));
    detail::TensorShapes shapes = saved.shapes_in(name);
    shapes.erase(kRatesKey);
    detail::fill_optimizer_state(optimizer, parameters(), shapes,
                                 [&](const std::string& key, const auto& part) {
                                   saved.read(strf("{}/{}", name, key), part);
                                 });
  };
  add({name, StateScope::kShared, {}, {}, held, load_in_place});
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

std::vector<HeldTensor> TrainingState::held_tensors(int rank) const {
  std::vector<HeldTensor> all;
  for (const Item& item : items_) {
    const bool is_shared = item.scope == StateScope::kShared;
    std::vector<HeldTensor> tensors = item.held ? item.held() : std::vector<HeldTensor>{};
    for (const auto& [key, tensor] : item.held ? TensorMap{} : item.save())
      tensors.push_back({key, {tensor}, is_shared ? Holders::kFirstCounts : Holders::kThisRank});
    const std::string folder = (is_shared ? item.name : folder_of_rank(rank, item.name)) + "/";
    for (HeldTensor& tensor : tensors) all.emplace_back(std::move(tensor)).key.insert(0, folder);
  }
  return all;
}

void TrainingState::load(const Group& group, detail::SavedState& saved, int saved_ranks) {
  for (const Item& item : items_) {
    try {
      if (item.load_in_place) {
        item.load_in_place(saved);
      } else if (item.scope == StateScope::kShared) {
        item.load(saved.get_all(item.name));
      } else if (item.scope == StateScope::kSummed && saved_ranks != group.size()) {
        item.load(regrouped(saved, item.name, saved_ranks, group.rank()));
      } else if (group.rank() < saved_ranks) {
        item.load(saved.get_all(folder_of_rank(group.rank(), item.name)));
      }
    } catch (const std::out_of_range&) {
      throw InputError(
          strf("the checkpoint has no {}, or has it in another form", in_quotes(item.name)));
    }
  }
}

}  // namespace dtrain
