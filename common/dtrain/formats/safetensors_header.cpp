#include "dtrain/formats/safetensors_header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include <nlohmann/json.hpp>

#include "dtrain/text.h"

namespace dtrain::formats {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

// Its objects are sorted maps, so a header with many tensors is read and written in n log n.
using SortedJson = nlohmann::json;

constexpr std::array<std::string_view, 10> kElementNames{"F64", "F32", "F16", "BF16", "I64",
                                                         "I32", "I16", "I8",  "U8",   "BOOL"};
constexpr const char* kMetadataKey = "__metadata__";

template <class Integer>
std::vector<Integer> counts_in(const SortedJson& list) {
  std::vector<Integer> counts;
  for (const auto& item : list.get_ref<const SortedJson::array_t&>())
    counts.push_back(static_cast<Integer>(item.get_ref<const SortedJson::number_unsigned_t&>()));
  return counts;
}

Array read_entry(const std::string& name, const SortedJson& entry, std::uint64_t data_bytes,
                 const fs::path& file) {
  const auto type = entry.at("dtype").get<std::string>();
  const std::optional<Element> element = safetensors_element(type);
  if (!element)
    refuse(file, strf("has {} of the unsupported type {}; convert it to float32", in_quotes(name),
                      in_quotes(type)));
  const auto range = counts_in<std::uint64_t>(entry.at("data_offsets"));
  Array array{.element = *element, .shape = counts_in<std::int64_t>(entry.at("shape"))};
  measure(array, file);
  if (range.size() != 2 || range[1] < range[0] || range[1] - range[0] != array.bytes)
    refuse(file, strf("is damaged: the size of {} does not match its shape", in_quotes(name)));
  if (range[1] > data_bytes)
    refuse(file, strf("is truncated: it ends inside {}; fetch it again", in_quotes(name)));
  array.offset = range[0];
  return array;
}

}  // namespace

SafetensorsHeader parse_safetensors(std::string_view content, const fs::path& file,
                                    std::optional<std::uint64_t> file_bytes) {
  std::uint64_t length = 0;
  if (content.size() <= sizeof length || content[sizeof length] != '{')
    refuse(file, "is not a safetensors file; write it with safetensors.torch.save_file");
  std::memcpy(&length, content.data(), sizeof length);
  if (length > std::min<std::uint64_t>(content.size() - sizeof length, kLongestSafetensorsHeader))
    refuse(file, "is truncated: it ends inside its header; fetch it again");

  const std::uint64_t data_start = sizeof length + length;
  SafetensorsHeader header;
  try {
    const SortedJson entries = SortedJson::parse(content.substr(sizeof length, length));
    for (const auto& [name, entry] : entries.items()) {
      if (name == kMetadataKey) {
        if (!entry.is_null()) entry.get_to(header.metadata);
      } else {
        header.arrays[name] =
            read_entry(name, entry, file_bytes.value_or(content.size()) - data_start, file);
        header.arrays[name].offset += data_start;
      }
    }
  } catch (const SortedJson::exception&) {
    refuse(file, "is damaged: its header is not what safetensors writes; fetch it again");
  }
  return header;
}

std::string lay_out_safetensors(SafetensorsHeader& header, const std::string& last) {
  // The format allows no gaps, so the widest types go first to keep every array aligned.
  std::vector<Array*> ordered;
  ordered.reserve(header.arrays.size());
  for (auto& [name, array] : header.arrays) {
    if (name != last) ordered.push_back(&array);
  }
  if (header.arrays.contains(last)) ordered.push_back(&header.arrays[last]);
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const Array* array) { return size_of(array->element); });
  std::uint64_t next = 0;
  for (Array* array : ordered) array->offset = std::exchange(next, next + array->bytes);

  header.metadata["format"] = "pt";
  SortedJson entries{{kMetadataKey, header.metadata}};
  for (const auto& [name, array] : header.arrays) {
    entries[name] = {{"dtype", safetensors_name(array.element)},
                     {"shape", array.shape},
                     {"data_offsets", {array.offset, array.offset + array.bytes}}};
  }
  std::string text = entries.dump(-1, ' ', false, SortedJson::error_handler_t::replace);
  text.append((8 - (text.size() % 8)) % 8, ' ');
  const std::uint64_t length = text.size();
  for (Array* array : ordered) array->offset += sizeof length + length;
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

std::string_view safetensors_name(Element element) {
  return kElementNames.at(static_cast<std::size_t>(element));
}

std::optional<Element> safetensors_element(std::string_view name) {
  const auto* const known = std::ranges::find(kElementNames, name);
  if (known == kElementNames.end()) return std::nullopt;
  return static_cast<Element>(known - kElementNames.begin());
}

}  // namespace dtrain::formats
