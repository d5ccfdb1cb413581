#include "launcher/track/weights.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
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

void refuse_to_replace(const fs::path& file) {
  if (is_present(file))
    throw InputError(
        strf("{} exists; remove it, or name another --output", in_quotes(file.native())));
}

}  // namespace

// docs/reference/checkpoint-format.md describes the tree.
Weights::Weights(const fs::path& checkpoint, const std::string& only)
    : reader_(runtime::open_checkpoint(checkpoint),
              std::make_unique<runtime::LocalFiles>(checkpoint)) {
  constexpr const char* kTree = "dtrain/tree";
  if (reader_.find(kTree) == nullptr) {
    const std::string module = only.empty() ? "model" : only;
    for (const auto& [name, type] : reader_.list(module + "/"))
      modules_[module][name.substr(module.size() + 1)] = name;
    return;
  }
  const Json first = Json::parse(read_whole(reader_, kTree)).at("entries");
  add_rank(first, only);
  const bool has_stages = std::any_of(
      first.begin(), first.end(), [](const Json& entry) { return entry.value("is_stage", false); });
  for (int rank = 1; has_stages && rank < reader_.info().world_size; ++rank)
    add_rank(Json::parse(read_whole(reader_, strf("ranks/{}/{}", rank, kTree))).at("entries"),
             only);
}

void Weights::add_rank(const Json& entries, const std::string& only) {
  for (const auto& [module, entry] : entries.items()) {
    if (entry.at("kind") != "module" || (!only.empty() && module != only)) continue;
    if (entry.contains("pretrained")) pretrained_[module] = entry["pretrained"];
    Names own;
    for (const auto& [key, node] : entry.at("state").items()) add_weight(own, key, node);
    Names& all = modules_[module];
    // This rank is a replica of a stage that has been added.
    if (std::ranges::all_of(own, [&](const auto& one) { return all.contains(one.first); }))
      continue;
    for (const auto& [key, stored] : own) {
      const std::string& ours = all.emplace(key, stored).first->second;
      if (ours != stored && read_whole(reader_, ours) != read_whole(reader_, stored)) {
        throw InputError(
            strf("the ranks have different layers under the name {}, so they cannot "
                 "be joined; read each with dtrain.load(path, rank=N)",
                 in_quotes(key)));
      }
    }
  }
}

void Weights::write(const fs::path& file) {
  Names weights;
  for (const auto& [module, own] : modules_) {
    for (const auto& [key, stored] : own)
      weights[modules_.size() > 1 ? strf("{}.{}", module, key) : key] = stored;
  }
  write(file, weights);
}

void Weights::write(const fs::path& file, const Names& weights) {
  formats::SafetensorsHeader header{
      .metadata = {{"format", "pt"}, {"step", std::to_string(reader_.info().step)}}};
  for (const auto& [name, stored] : weights) {
    const TensorType& type = reader_.type_of(stored);
    formats::measure(header.arrays[name] = {type.element, type.shape}, file);
  }
  const std::string head = formats::lay_out_safetensors(header);
  std::multimap<std::uint64_t, std::string> by_offset;
  for (const auto& [name, array] : header.arrays) by_offset.emplace(array.offset, weights.at(name));
  replace_file(file, Durability::kProcessCrash, [&](const ByteSink& sink) {
    sink(head);
    for (const auto& placed : by_offset) sink(read_whole(reader_, placed.second));
  });
}

std::vector<fs::path> Weights::write_for_user(const fs::path& path) {
  // A trainer may track a reference model beside its own.
  const auto found = pretrained_.find(modules_.size() == 1 ? modules_.begin()->first : "model");
  if (found == pretrained_.end() || path.extension() == ".safetensors") {
    const bool is_folder = !path.has_filename() || fs::is_directory(path);
    const fs::path file = is_folder ? path / "model.safetensors" : path;
    refuse_to_replace(file);
    fs::create_directories(fs::absolute(file).parent_path());
    write(file);
    return {file};
  }
  const Json fields = Json::parse(found->second);
  const Names& all = modules_.at(found->first);
  Names weights = fields.contains("names") ? Names() : all;
  for (const auto& [name, key] : fields.value("names", Names())) weights[name] = all.at(key);
  for (const std::string& key : fields.value("left_out", std::vector<std::string>()))
    weights.erase(key);
  // The names come from a file that may be a stranger's.
  const auto place_of = [&](const std::string& name) { return path / fs::path(name).filename(); };
  std::vector<fs::path> files{place_of(fields.at("weights"))};
  const Names texts = fields.at("files");
  for (const auto& [name, text] : texts) files.push_back(place_of(name));
  std::ranges::for_each(files, refuse_to_replace);
  fs::create_directories(path);
  write(files[0], weights);
  for (const auto& [name, text] : texts)
    replace_file(place_of(name), text, Durability::kProcessCrash);
  return files;
}

}  // namespace dtrain::launch
