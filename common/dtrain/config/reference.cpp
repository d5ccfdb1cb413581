#include "dtrain/config/reference.h"

#include <nlohmann/json.hpp>

#include "dtrain/config/schema.h"
#include "dtrain/json.h"
#include "dtrain/text.h"

namespace dtrain::config {
namespace {

/// Empty where the default is to have none, or depends on other settings.
std::string default_of(const Field& field) {
  const Node value = field.binding.current();
  if (field.key == "model.name") return "";
  return value.items.empty() ? value.text : in_one_line(value);
}

Json empty_section() {
  return {{"type", {"object", "null"}},
          {"additionalProperties", false},
          {"properties", {{"<<", Json::object()}}}};
}

}  // namespace

std::string json_schema() {
  Json root{
      {"$schema", "http://json-schema.org/draft-07/schema#"},
      {"title", "dtrain config"},
      {"anyOf",
       {{{"required", {"data", "model"}}},
        {{"required", {"launch"}}, {"properties", {{"launch", {{"required", {"command"}}}}}}}}},
      {"patternProperties", {{"^x-", Json::object()}}}};
  root.update(empty_section());
  Config defaults;
  for (const Field& field : fields(defaults)) {
    const std::vector<std::string> parts = split(field.key, '.');
    if (parts.size() > 1 && !root["properties"].contains(parts[0]))
      root["properties"][parts[0]] = empty_section();
    const std::string initial = default_of(field);
    Json entry{{"description",
                initial.empty() ? field.help : strf("{} Default: {}", field.help, initial)}};
    entry.update(Json::parse(field.binding.json_schema()));
    (parts.size() > 1 ? root["properties"][parts[0]] : root)["properties"][parts.back()] = entry;
  }
  return to_text(root, 1) + '\n';
}

std::string reference_table() {
  std::string table = "| Key | Takes | Default | Meaning |\n|---|---|---|---|\n";
  Config defaults;
  for (const Field& field : fields(defaults)) {
    if (field.key.starts_with("launch.")) continue;
    table += strf("| `{}` | {} | {} | {} |\n", field.key, field.binding.type, default_of(field),
                  field.help);
  }
  return table;
}

}  // namespace dtrain::config
