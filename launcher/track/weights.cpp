#include "launcher/track/weights.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "dtrain/formats/safetensors_header.h"
#include "dtrain/json.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/reader.h"

namespace dtrain::launch {
namespace {

using runtime::CheckpointReader;
using runtime::TensorType;

/// In row-major order.
std::string read_whole(CheckpointReader& reader, const std::string& name) {
  const TensorType& type = reader.type_of(name);
  const runtime::Region all = runtime::Region::all_of(type);
  std::string stored(runtime::count_bytes(type, all), '\0');
  if (!stored.empty()) reader.read(name, all, stored);
  if (type.order.empty()) return stored;

  const std::size_t width = formats::size_of(type.element);
  std::vector<std::size_t> strides(type.shape.size());
  for (std::size_t stride = width, at = strides.size(); at-- > 0;) {
    const auto dimension = static_cast<std::size_t>(type.order[at]);
    strides[dimension] =
        std::exchange(stride, stride * static_cast<std::size_t>(type.shape[dimension]));
  }
  std::string ordered;
  ordered.reserve(stored.size());
  while (ordered.size() < stored.size()) {
    std::size_t source = 0;
    for (std::size_t rest = ordered.size() / width, at = strides.size(); at-- > 0;) {
      const auto extent = static_cast<std::size_t>(type.shape[at]);
      source += (std::exchange(rest, rest / extent) % extent) * strides[at];
    }
    ordered.append(stored, source, width);
  }
  return ordered;
}

/// A tensor that wraps others gives each of those, under its own name and theirs.
void add_weight(std::map<std::string, std::string>& weights, const std::string& name,
                const Json& node) {
  if (node.is_string() && node.get<std::string>().starts_with('$'))
    weights[name] = node.get<std::string>().substr(1);
  if (!node.is_object() || node.value("$", Json()) != "tensor") return;
  if (!node.contains("inner")) return void(weights[name] = node.at("name"));
  for (const auto& [key, inner] : node["inner"].items())
    add_weight(weights, strf("{}.{}", name, key), inner);
}

/// The stored tensor behind each weight's name. docs/checkpoint-format.md describes the tree.
std::map<std::string, std::string> find_weights(CheckpointReader& reader) {
  constexpr const char* kTree = "dtrain/tree";
  constexpr std::string_view kModel = "model/";
  std::map<std::string, std::string> weights;
  if (reader.find(kTree) == nullptr) {
    for (const auto& [name, type] : reader.list(std::string(kModel)))
      weights[name.substr(kModel.size())] = name;
    return weights;
  }
  const Json entries = Json::parse(read_whole(reader, kTree)).at("entries");
  const auto is_module = [](const Json& entry) { return entry.at("kind") == "module"; };
  const bool are_several = std::count_if(entries.begin(), entries.end(), is_module) > 1;
  for (const auto& [module, entry] : entries.items()) {
    if (!is_module(entry)) continue;
    for (const auto& [key, node] : entry.at("state").items()) {
      const std::string name = are_several ? strf("{}.{}", module, key) : key;
      add_weight(weights, name, node);
    }
  }
  return weights;
}

}  // namespace

bool export_weights(const fs::path& checkpoint, const fs::path& file) {
  CheckpointReader reader(runtime::open_checkpoint(checkpoint),
                          std::make_unique<runtime::LocalFiles>(checkpoint));
  const std::map<std::string, std::string> weights = find_weights(reader);
  if (weights.empty()) return false;
  formats::SafetensorsHeader header{.metadata = {{"step", std::to_string(reader.info().step)}}};
  for (const auto& [name, stored] : weights) {
    const TensorType& type = reader.type_of(stored);
    formats::measure(header.arrays[name] = {type.element, type.shape}, file);
  }
  const std::string head = formats::lay_out_safetensors(header);
  std::multimap<std::uint64_t, std::string> by_offset;
  for (const auto& [name, array] : header.arrays) by_offset.emplace(array.offset, weights.at(name));
  replace_file(file, Durability::kProcessCrash, [&](const ByteSink& sink) {
    sink(head);
    for (const auto& placed : by_offset) sink(read_whole(reader, placed.second));
  });
  return true;
}

}  // namespace dtrain::launch
