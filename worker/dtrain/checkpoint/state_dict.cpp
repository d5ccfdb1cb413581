#include "dtrain/checkpoint/state_dict.h"

#include <unordered_set>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/checkpoint/saved_state.h"
#include "dtrain/error.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

std::vector<std::string> find_misfits(const TensorMap& own, const detail::TensorShapes& given) {
  std::unordered_set<const void*> filled;  // a tied weight need be given under only one name
  for (const auto& [name, tensor] : own) {
    if (given.contains(name)) filled.insert(tensor.const_data_ptr());
  }
  std::vector<std::string> misfits;
  for (const auto& [name, tensor] : own) {
    const auto found = given.find(name);
    if (found != given.end() && tensor.sizes() != found->second) {
      misfits.push_back(c10::str(name, " is ", at::IntArrayRef(found->second), " there and ",
                                 tensor.sizes(), " here"));
    } else if (!filled.contains(tensor.const_data_ptr()) &&
               !name.ends_with("num_batches_tracked")) {
      misfits.push_back(name + " is missing");
    }
  }
  for (const auto& entry : given) {
    if (!own.contains(entry.first)) misfits.push_back(entry.first + " is not in the model");
  }
  return misfits;
}

}  // namespace

TensorMap state_dict(const torch::nn::Module& module) {
  TensorMap tensors;
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : named) {
      if (item->defined()) tensors[item.key()] = item->detach();
    }
  }
  return tensors;
}

void detail::check_fit(const TensorMap& own, const TensorShapes& given, const std::string& source) {
  constexpr std::size_t kMostListed = 5;
  std::vector<std::string> misfits = find_misfits(own, given);
  if (const std::size_t count = misfits.size(); count > kMostListed) {
    misfits.resize(kMostListed);
    misfits.push_back(strf("and {} more", count - kMostListed));
  }
  if (!misfits.empty())
    throw InputError(strf("{} does not fit the model: {}", source, printable(join(misfits, "; "))));
}

void load_state_dict(torch::nn::Module& module, const TensorMap& tensors,
                     const std::string& source) {
  const TensorMap own = state_dict(module);
  detail::check_fit(own, detail::shapes_of(tensors), source);
  for (const auto& [name, tensor] : tensors) own.at(name).copy_(tensor);
}

TensorMap detail::read_weights(const fs::path& file, const std::string& tracked) {
  std::error_code ignored;
  if (fs::is_directory(file, ignored) && fs::exists(weights_file(file), ignored) &&
      !is_checkpoint(file))
    return load_safetensors(weights_file(file));
  if (fs::is_directory(file, ignored)) return load_from_checkpoint(file, tracked);
  // Format 1 had a file for each tracked thing, and such a path still stands for that thing.
  if (!fs::exists(file, ignored) && is_checkpoint(file.parent_path()))
    return load_from_checkpoint(file.parent_path(), file.stem());
  return load_safetensors(file);
}

void load_weights(torch::nn::Module& module, const fs::path& file) {
  load_state_dict(module, detail::read_weights(file, "model"), printable(file.native()));
}

}  // namespace dtrain
