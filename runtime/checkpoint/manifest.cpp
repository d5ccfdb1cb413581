#include "runtime/checkpoint/manifest.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/formats/safetensors_header.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/file_name.h"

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

SortedJson to_json(const StoredFile& file) {
  return {{"bytes", file.bytes},
          {"crc32", to_hex(file.crc32)},
          {"block_bytes", file.block_bytes},
          {"checksums_at", file.checksums_at},
          {"checksums_crc32", to_hex(file.checksums_crc32)}};
}

SortedJson to_json(const TensorGroup& group, const std::vector<Placement>& placements,
                   const std::map<std::string, std::size_t>& file_numbers) {
  SortedJson entry{{"dtype", formats::safetensors_name(group.type.element)},
                   {"shape", group.type.shape},
                   {"names", group.names}};
  if (!group.type.order.empty()) entry["order"] = group.type.order;
  SortedJson& pieces = entry["pieces"];
  for (const auto& [file, region] : placements)
    pieces.push_back(SortedJson::array({file_numbers.at(file), region.offset, region.shape}));
  return entry;
}

SortedJson to_json(const std::optional<Score>& score) {
  if (!score || !std::isfinite(score->value)) return {};
  return {
      {"name", score->name}, {"value", score->value}, {"lower_is_better", score->lower_is_better}};
}

void check_types(const Manifest& manifest) {
  std::map<std::string_view, const TensorType*> types;
  for (const auto& [group, placements] : manifest.groups) {
    for (const std::string& name : group.names) {
      if (*types.try_emplace(name, &group.type).first->second != group.type)
        throw std::runtime_error(strf("the ranks disagree about the shape of {}", in_quotes(name)));
    }
  }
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

std::uint64_t size_in(const SortedJson& entry, const char* key) {
  return static_cast<std::uint64_t>(count_in(entry.at(key)));
}

TensorType type_in(const SortedJson& entry) {
  const auto element = formats::safetensors_element(entry.at("dtype").get<std::string>());
  require(element.has_value());
  return {*element, shape_in(entry.at("shape")),
          entry.contains("order") ? shape_in(entry["order"]) : Shape{}};
}

StoredFile file_in(const std::string& path, const SortedJson& entry) {
  return {path, size_in(entry, "bytes"), from_hex(entry.at("crc32").get<std::string>())};
}

void read_format_2(const SortedJson& fields, Manifest& manifest) {
  for (const auto& [name, file] : manifest.files) {
    const SortedJson& entry = fields["files"][name];
    FileChecksums& sums = manifest.indexes[name].checksums;
    sums = {file.bytes, file.crc32, size_in(entry, "block_bytes")};
    const auto digits = entry.at("block_crc32").get<std::string>();
    for (std::size_t at = 0; at < digits.size(); at += kChecksumDigits)
      sums.blocks.push_back(from_hex(std::string_view(digits).substr(at, kChecksumDigits)));
    require(sums.block_bytes > 0 &&
            sums.blocks.size() == (file.bytes + sums.block_bytes - 1) / sums.block_bytes);
  }
  for (const auto& [name, entry] : fields.at("tensors").items()) {
    const TensorType type = type_in(entry);
    require(!entry.at("pieces").empty());
    for (const SortedJson& stored : entry["pieces"]) {
      const Region region{shape_in(stored.at("offset")), shape_in(stored.at("shape"))};
      const std::uint64_t position = size_in(stored, "position");
      const auto index = manifest.indexes.find(stored.at("file"));
      require(index != manifest.indexes.end() && is_valid(type, region) &&
              position + count_bytes(type, region) <= index->second.checksums.bytes);
      index->second.pieces.push_back({{name, type, region}, position});
    }
  }
  for (const auto& [name, index] : manifest.indexes)
    manifest.add(name, manifest.files.at(name), index.pieces);
}

void read_format_3(const SortedJson& fields, Manifest& manifest) {
  std::vector<std::string> ids;
  for (const auto& [path, entry] : fields.at("files").items()) {
    const std::optional<FileName> name = name_in_path(path);
    require(name.has_value());
    StoredFile& file = manifest.files[ids.emplace_back(name->id())] = file_in(path, entry);
    file.block_bytes = size_in(entry, "block_bytes");
    file.checksums_at = size_in(entry, "checksums_at");
    file.checksums_crc32 = from_hex(entry.at("checksums_crc32").get<std::string>());
    require(file.block_bytes > 0 && file.checksums_at < file.bytes &&
            (file.bytes - file.checksums_at) / sizeof file.crc32 >=
                (file.checksums_at + file.block_bytes - 1) / file.block_bytes);
  }
  require(ids.size() == manifest.files.size());
  for (const SortedJson& entry : fields.at("groups")) {
    const TensorGroup group{type_in(entry), entry.at("names")};
    std::vector<Placement>& placements = manifest.groups[group];
    for (const SortedJson& piece : entry.at("pieces")) {
      const std::int64_t file = count_in(piece.at(0));
      Region region{shape_in(piece.at(1)), shape_in(piece.at(2))};
      require(file < std::ssize(ids) && is_valid(group.type, region));
      placements.push_back({ids.begin()[file], std::move(region)});
    }
    require(!placements.empty());
  }
}

}  // namespace

std::optional<int> rank_in_name(std::string_view name) {
  constexpr std::string_view kPrefix = "ranks/";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  int rank = 0;
  const char* const end = std::from_chars(name.begin() + kPrefix.size(), name.end(), rank).ptr;
  const bool is_whole = end != name.begin() + kPrefix.size() && end != name.end() && *end == '/';
  return is_whole ? std::optional(rank) : std::nullopt;
}

void Manifest::add(const std::string& id, const StoredFile& file,
                   const std::vector<PlacedPiece>& pieces) {
  files[id] = file;
  const std::optional<FileName> own = FileName::parse(id);
  using Cut = std::pair<TensorType, std::vector<Region>>;
  std::map<std::string_view, Cut> cuts;
  for (const auto& [piece, position] : pieces) {
    if (own && rank_in_name(piece.name) == own->rank && piece.region == Region::all_of(piece.type))
      continue;
    cuts.try_emplace(piece.name, Cut{piece.type, {}}).first->second.second.push_back(piece.region);
  }
  std::map<Cut, std::vector<std::string>> alike;
  for (auto& [name, cut] : cuts) alike[std::move(cut)].emplace_back(name);
  for (auto& [cut, names] : alike) {
    std::vector<Placement>& placements = groups[{cut.first, std::move(names)}];
    for (const Region& region : cut.second) placements.push_back({id, region});
  }
}

void Manifest::merge(Manifest other) {
  files.merge(other.files);
  while (!other.groups.empty()) {
    auto [ours, is_new, theirs] = groups.insert(other.groups.extract(other.groups.begin()));
    if (!is_new) std::ranges::move(theirs.mapped(), std::back_inserter(ours->second));
  }
}

std::string with_checksum(std::string_view body) {
  return strf("{}{}\"{}\"\n}}\n", body, kOwnChecksumKey, to_hex(crc32_of(body)));
}

std::string write_manifest(const Manifest& manifest) {
  check_types(manifest);
  std::map<std::string, std::string> ids;  // by path, which is the order in the text
  for (const auto& [id, file] : manifest.files) ids[file.path] = id;
  std::map<std::string, std::size_t> numbers;
  std::vector<std::string> files;
  for (const auto& [path, id] : ids) {
    numbers[id] = files.size();
    files.push_back(
        strf("\n    {}: {}", in_one_line(path), in_one_line(to_json(manifest.files.at(id)))));
  }
  std::vector<std::string> groups;
  groups.reserve(manifest.groups.size());
  for (const auto& [group, placements] : manifest.groups)
    groups.push_back("\n    " + in_one_line(to_json(group, placements, numbers)));
  const CheckpointInfo& info = manifest.info;
  return with_checksum(
      strf("{{\n  \"format_version\": {},\n  \"step\": {},\n  \"world_size\": {},\n"
           "  \"step_seconds\": {},\n  \"score\": {},\n  \"config\": {},\n"
           "  \"files\": {{{}\n  }},\n  \"groups\": [{}\n  ]",
           kCheckpointFormatVersion, info.step, info.world_size, in_one_line(info.step_seconds),
           in_one_line(to_json(info.score)), in_one_line(info.config), join(files, ","),
           join(groups, ",")));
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
    if (manifest.format_version == kCheckpointFormatVersion) {
      read_format_3(fields, manifest);
      return manifest;
    }
    for (const auto& [name, entry] : fields.at("files").items()) {
      require(!contains(name, "/"));
      manifest.files[name] = file_in(name, entry);
    }
    if (manifest.format_version != 1) read_format_2(fields, manifest);
    return manifest;
  } catch (const SortedJson::exception&) {
    throw DamagedCheckpoint("manifest.json lacks a field");
  }
}

}  // namespace dtrain::runtime
