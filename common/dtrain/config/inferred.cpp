#include "dtrain/config/inferred.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "dtrain/formats/safetensors_header.h"
#include "dtrain/json.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"

namespace dtrain::config {
namespace {

constexpr const char* kOfTheRun = "the run's config";

// A file that cannot be read gives nothing here. Whatever needs it says why.
std::vector<Setting> shape_of_gpt(const fs::path& weights) try {
  constexpr std::int64_t kWidthOfAHead = 64;  // in every size of GPT-2
  const MappedFile file(weights);
  std::vector<Setting> settings;
  const auto add = [&](const char* key, std::int64_t value) {
    settings.push_back({key, Node::scalar(std::to_string(value)), shown_path(weights)});
  };
  const Json beside =
      parse_shallow(try_read_file(RunDirectory(weights.parent_path()).gpt_config()).value_or(""));
  if (beside.contains("n_head") && beside["n_head"].is_number_integer())
    add("model.heads", beside["n_head"]);
  std::int64_t blocks = 0;
  for (const auto& [name, array] : formats::parse_safetensors(file.bytes(), weights).arrays) {
    if (name.ends_with(".ln_1.weight")) ++blocks;
    if (array.shape.size() != 2) continue;
    if (name.ends_with("wte.weight")) {
      add("model.vocabulary", array.shape[0]);
      add("model.width", array.shape[1]);
      if (array.shape[1] % kWidthOfAHead == 0) add("model.heads", array.shape[1] / kWidthOfAHead);
    } else if (name.ends_with("wpe.weight")) {
      add("model.positions", array.shape[0]);
      add("data.context", array.shape[0]);
    }
  }
  if (blocks > 0) add("model.depth", blocks);
  return settings;
} catch (const std::runtime_error&) {
  return {};
}

}  // namespace

std::vector<Setting> settings_of_run(const Node& saved) {
  const auto find = [&](std::string_view key) {
    const Node* const section = saved.find(std::string(key.substr(0, key.find('.'))));
    return section == nullptr ? nullptr : section->find(std::string(key.substr(key.find('.') + 1)));
  };
  const auto has = [&](std::string_view key, std::string_view value) {
    return find(key) != nullptr && find(key)->text == value;
  };
  std::vector<Setting> settings;
  // A run that does not record this began when only PNG and JPEG were read.
  if (has("data.format", "image_folder") && !has("data.pictures", "all"))
    settings.push_back({"data.pictures", Node::scalar("png_jpeg"), kOfTheRun});
  for (const char* const key : {"model.width", "model.depth", "model.heads", "model.positions",
                                "model.vocabulary", "data.context"}) {
    if (has("model.name", "gpt") && find(key) != nullptr)
      settings.push_back({key, *find(key), kOfTheRun});
  }
  return settings;
}

std::vector<Setting> inferred_settings(const Config& config) {
  std::vector<Setting> settings;
  if (config.launch.resume && !config.launch.run_dir.empty()) {
    const auto saved = try_read_file(RunDirectory(config.launch.run_dir).config());
    settings = settings_of_run(parse_yaml(saved.value_or("")).root);
  }
  if (config.model.name == ModelName::kGpt && !config.model.weights.empty())
    std::ranges::move(shape_of_gpt(weights_file(config.model.weights)),
                      std::back_inserter(settings));
  if (!config.has_classes())
    settings.push_back({"checkpoint.best", Node::scalar("loss"), "config"});
  return settings;
}

}  // namespace dtrain::config
