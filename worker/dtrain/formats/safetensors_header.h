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

/// All of a file that comes before the data. Here the offsets count from the data's beginning.
std::string write_safetensors_header(const SafetensorsHeader& header);

}  // namespace dtrain::formats
