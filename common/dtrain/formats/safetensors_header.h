#pragma once

#include <map>
#include <string>

#include "dtrain/formats/array.h"

namespace dtrain::formats {

struct SafetensorsHeader {
  std::map<std::string, Array> arrays;
  std::map<std::string, std::string> metadata;
};

inline constexpr std::uint64_t kLongestSafetensorsHeader =
    100'000'000;  ///< The format's own limit.

/// `content` is a whole file, or else the beginning of one of `file_bytes`. Every array is sure to
/// lie within the file.
SafetensorsHeader parse_safetensors(std::string_view content, const fs::path& file,
                                    std::optional<std::uint64_t> file_bytes = {});

/// Gives each array its place in a new file, and returns all that comes before the data. An array
/// of bytes that is named `last` goes after all others.
std::string lay_out_safetensors(SafetensorsHeader& header, const std::string& last = "");

/// Between an element and its name, such as "F32".
std::string_view safetensors_name(Element element);
std::optional<Element> safetensors_element(std::string_view name);

}  // namespace dtrain::formats
