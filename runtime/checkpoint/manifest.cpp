#include "runtime/checkpoint/manifest.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/formats/safetensors_header.h"
#include "dtrain/text.h"

namespace dtrain::runtime {
namespace {

// Its objects are sorted maps, so a manifest with many tensors is read in n log n.
using SortedJson = nlohmann::json;

// The checksum is of the text before it, so checking it does not depend on how numbers are printed.
constexpr std::string_view kOwnChecksumKey = ",\n  \"crc32\": ";
constexpr std::size_t kChecksumDigits = 8;

std::string in_one_line(const SortedJson& value) {
  return value.dump(-1, ' ', false, SortedJson::error_handler_t::replace);
}

std::string to_hex(std::uint32_t checksum) { return strf("{:08x}", checksum); }

void require(bool holds) {
  if (!holds) throw DamagedCheckpoint("manifest.json contradicts itself");
}

std::uint32_t from_hex(std::string_view digits) {
  std::uint32_t checksum = 0;
  require(std::from_chars(digits.begin(), digits.end(), checksum, 16).ptr == digits.end());
  return checksum;
}

SortedJson to_json(const FileChecksums& file) {
  std::string blocks;
  for (const std::uint32_t block : file.blocks) blocks += to_hex(block);
  return {{"bytes", file.bytes},
          {"crc32", to_hex(file.whole)},
          {"block_bytes", file.block_bytes},
          {"block_crc32", blocks}};
}

SortedJson to_json(const StoredTensor& tensor) {
  SortedJson entry{{"dtype", formats::safetensors_name(tensor.type.element)},
                   {"shape", tensor.type.shape},
                   {"pieces", SortedJson::array()}};
  if (!tensor.type.order.empty()) entry["order"] = tensor.type.order;
  for (const auto& [file, position, region] : tensor.pieces) {
    entry["pieces"].push_back({{"file", file},
                               {"position", position},
                               {"offset", region.offset},
                               {"shape", region.shape}});
  }
  return entry;
}

SortedJson to_json(const std::optional<Score>& score) {
  if (!score || !std::isfinite(score->value)) return {};
  return {
      {"name", score->name}, {"value", score->value}, {"lower_is_better", score->lower_is_better}};
}

template <class Entries>
std::string one_per_line(const Entries& entries) {
  std::vector<std::string> lines;
  lines.reserve(entries.size());
  for (const auto& [name, entry] : entries)
    lines.push_back(strf("\n    {}: {}", in_one_line(name), in_one_line(to_json(entry))));
  return "{" + join(lines, ",") + "\n  }";
}

// The library would also take a fraction, or a number that is out of range.
std::int64_t count_in(const SortedJson& value) {
  require(value.is_number_unsigned() && value.get<std::int64_t>() >= 0);
  return value;
}

Shape shape_in(const SortedJson& list) {
  require(list.is_array());
  Shape shape;
  for (const SortedJson& extent : list) shape.push_back(count_in(extent));
  return shape;
}

CheckpointInfo read_info(const SortedJson& fields) {
  CheckpointInfo info{.step = count_in(fields.at("step")),
                      .world_size = static_cast<int>(count_in(fields.at("world_size"))),
                      .step_seconds = fields.at("step_seconds"),
                      .config = fields.at("config")};
  if (const SortedJson& score = fields.at("score"); !score.is_null())
    info.score = {score.at("name"), score.at("value"), score.at("lower_is_better")};
  return info;
}

FileChecksums read_file_entry(const SortedJson& entry, int format_version) {
  FileChecksums file{static_cast<std::uint64_t>(count_in(entry.at("bytes"))),
                     from_hex(entry.at("crc32").get<std::string>())};
  if (format_version == 1) return file;
  file.block_bytes = static_cast<std::uint64_t>(count_in(entry.at("block_bytes")));
  const auto digits = entry.at("block_crc32").get<std::string>();
  for (std::size_t at = 0; at < digits.size(); at += kChecksumDigits)
    file.blocks.push_back(from_hex(std::string_view(digits).substr(at, kChecksumDigits)));
  require(file.block_bytes > 0 &&
          file.blocks.size() == (file.bytes + file.block_bytes - 1) / file.block_bytes);
  return file;
}

StoredTensor read_tensor_entry(const SortedJson& entry, const Manifest& manifest) {
  const auto element = formats::safetensors_element(entry.at("dtype").get<std::string>());
  require(element.has_value());
  StoredTensor tensor{{*element, shape_in(entry.at("shape")),
                       entry.contains("order") ? shape_in(entry["order"]) : Shape{}}};
  for (const SortedJson& stored : entry.at("pieces")) {
    const StoredPiece& piece = tensor.pieces.emplace_back(
        StoredPiece{stored.at("file"),
                    static_cast<std::uint64_t>(count_in(stored.at("position"))),
                    {shape_in(stored.at("offset")), shape_in(stored.at("shape"))}});
    const auto file = manifest.files.find(piece.file);
    require(file != manifest.files.end() && is_valid(tensor.type, piece.region) &&
            piece.position + count_bytes(tensor.type, piece.region) <= file->second.bytes);
  }
  require(!tensor.pieces.empty());
  return tensor;
}

}  // namespace

void Manifest::merge(const Manifest& other) {
  files.insert(other.files.begin(), other.files.end());
  for (const auto& [name, theirs] : other.tensors) {
    StoredTensor& ours = tensors.try_emplace(name, StoredTensor{theirs.type}).first->second;
    if (ours.type != theirs.type)
      throw std::runtime_error(strf("the ranks disagree about the shape of {}", in_quotes(name)));
    for (const StoredPiece& piece : theirs.pieces) {
      if (std::ranges::count(ours.pieces, piece.region, &StoredPiece::region) == 0)
        ours.pieces.push_back(piece);
    }
  }
}

std::string with_checksum(std::string_view body) {
  return strf("{}{}\"{}\"\n}}\n", body, kOwnChecksumKey, to_hex(crc32_of(body)));
}

std::string write_manifest(const Manifest& manifest) {
  const CheckpointInfo& info = manifest.info;
  return with_checksum(
      strf("{{\n  \"format_version\": {},\n  \"step\": {},\n  \"world_size\": {},\n"
           "  \"step_seconds\": {},\n  \"score\": {},\n  \"config\": {},\n"
           "  \"files\": {},\n  \"tensors\": {}",
           kCheckpointFormatVersion, info.step, info.world_size, in_one_line(info.step_seconds),
           in_one_line(to_json(info.score)), in_one_line(info.config), one_per_line(manifest.files),
           one_per_line(manifest.tensors)));
}

Manifest parse_manifest(std::string_view text) {
  const SortedJson fields = SortedJson::parse(text, nullptr, /*allow_exceptions=*/false);
  // This comes first, because a later format need not have our checksum.
  if (fields.contains("format_version") && fields["format_version"].is_number() &&
      fields["format_version"] > kCheckpointFormatVersion) {
    throw InputError(strf("has format version {}, and this dtrain reads up to {}; upgrade dtrain",
                          in_one_line(fields["format_version"]), kCheckpointFormatVersion));
  }
  if (text != with_checksum(text.substr(0, text.rfind(kOwnChecksumKey))))
    throw DamagedCheckpoint("manifest.json is cut short or altered");
  try {
    Manifest manifest{static_cast<int>(count_in(fields.at("format_version"))), read_info(fields)};
    for (const auto& [name, entry] : fields.at("files").items()) {
      require(!contains(name, "/"));
      manifest.files[name] = read_file_entry(entry, manifest.format_version);
    }
    if (manifest.format_version == 1) return manifest;
    for (const auto& [name, entry] : fields.at("tensors").items())
      manifest.tensors[name] = read_tensor_entry(entry, manifest);
    return manifest;
  } catch (const SortedJson::exception&) {
    throw DamagedCheckpoint("manifest.json lacks a field");
  }
}

}  // namespace dtrain::runtime
