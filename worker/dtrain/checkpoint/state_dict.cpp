#include "dtrain/checkpoint/state_dict.h"

#include <unordered_set>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

std::vector<std::string> find_misfits(const TensorMap& own, const TensorMap& given) {
  std::unordered_set<const void*> filled;  // a tied weight need be given under only one name
  for (const auto& [name, tensor] : own) {
    if (given.contains(name)) filled.insert(tensor.const_data_ptr());
  }
  std::vector<std::string> misfits;
  for (const auto& [name, tensor] : own) {
    const auto found = given.find(name);
    if (found != given.end() && found->second.sizes() != tensor.sizes()) {
      misfits.push_back(
          c10::str(name, " is ", found->second.sizes(), " there and ", tensor.sizes(), " here"));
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

void load_state_dict(torch::nn::Module& module, const TensorMap& tensors,
                     const std::string& source) {
  constexpr std::size_t kMostListed = 5;
  const TensorMap own = state_dict(module);
  std::vector<std::string> misfits = find_misfits(own, tensors);
  if (const std::size_t count = misfits.size(); count > kMostListed) {
    misfits.resize(kMostListed);
    misfits.push_back(strf("and {} more", count - kMostListed));
  }
  if (!misfits.empty())
    throw InputError(strf("{} does not fit the model: {}", source, printable(join(misfits, "; "))));
  for (const auto& [name, tensor] : tensors) own.at(name).copy_(tensor);
}

void load_weights(torch::nn::Module& module, const fs::path& file) {
  load_state_dict(module, load_safetensors(file), printable(file.native()));
}

}  // namespace dtrain
