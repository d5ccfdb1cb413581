#pragma once

#include <map>
#include <string>

#include "dtrain/formats/array.h"

namespace dtrain::formats {

struct SafetensorsHeader {
  std::map<std::string, Array> arrays;
  std::map<std::string, std::string> metadata;
};

/// `content` is a whole file. Every array is sure to lie within it.
SafetensorsHeader parse_safetensors(std::string_view content, const fs::path& file);

/// Gives each array its place in a new file, and returns all that comes before the data.
std::string lay_out_safetensors(SafetensorsHeader& header);

/// Between an element and its name, such as "F32".
std::string_view safetensors_name(Element element);
std::optional<Element> safetensors_element(std::string_view name);

}  // namespace dtrain::formats
