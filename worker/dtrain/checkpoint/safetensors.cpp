#include "dtrain/checkpoint/safetensors.h"

#include <algorithm>
#include <bit>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/json.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

const std::string& type_name(const std::string& name, at::ScalarType type) {
  static const std::map<at::ScalarType, std::string> kNames{
      {at::kDouble, "F64"}, {at::kFloat, "F32"}, {at::kHalf, "F16"},  {at::kBFloat16, "BF16"},
      {at::kLong, "I64"},   {at::kInt, "I32"},   {at::kShort, "I16"}, {at::kChar, "I8"},
      {at::kByte, "U8"},    {at::kBool, "BOOL"}};
  const auto found = kNames.find(type);
  if (found == kNames.end()) {
    throw InputError(
        strf("cannot save {}: safetensors has no type {}", in_quotes(name), c10::toString(type)));
  }
  return found->second;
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

void save_safetensors(const fs::path& file, const TensorMap& tensors,
                      const std::map<std::string, std::string>& metadata) {
  // The format allows no gaps, so the widest types go first to keep every tensor aligned.
  std::vector<std::pair<std::string, at::Tensor>> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto& item) { return item.second.element_size(); });

  Json header{{"__metadata__", metadata}};
  header["__metadata__"]["format"] = "pt";
  std::size_t data_size = 0;
  for (const auto& [name, tensor] : ordered) {
    header[name] = {{"dtype", type_name(name, tensor.scalar_type())},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {data_size, data_size + tensor.nbytes()}}};
    data_size += tensor.nbytes();
  }
  std::string header_text = to_text(header);
  header_text.append((8 - (header_text.size() % 8)) % 8, ' ');
  const std::uint64_t header_size = header_text.size();

  std::string bytes;
  bytes.reserve(sizeof header_size + header_size + data_size);
  bytes.append(reinterpret_cast<const char*>(&header_size), sizeof header_size).append(header_text);
  for (const auto& item : ordered) {
    const at::Tensor dense = item.second.detach().cpu().contiguous();
    bytes.append(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  }
  replace_file(file, bytes, Durability::kPowerLoss);
}

}  // namespace dtrain
