#include "dtrain/formats/checkpoint_folder.h"

#include <cmath>

#include <nlohmann/json.hpp>
#include <zlib.h>

#include "dtrain/error.h"
#include "dtrain/json.h"
#include "dtrain/text.h"

namespace dtrain::formats {
namespace {

constexpr std::string_view kStepPrefix = "step-";
constexpr const char* kManifestName = "manifest.json";
constexpr const char* kUnfinished = ".partial";

class Damaged : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

std::string checksum(std::string_view bytes) {
  return strf("{:08x}", crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

Json fields_of(const Manifest& manifest) {
  Json score;
  if (const auto& given = manifest.score; given && std::isfinite(given->value))
    score = {{"name", given->name},
             {"value", given->value},
             {"lower_is_better", given->lower_is_better}};
  return {{"format_version", kCheckpointFormatVersion},
          {"step", manifest.step},
          {"world_size", manifest.world_size},
          {"step_seconds", manifest.step_seconds},
          {"score", score},
          {"config", manifest.config}};
}

Manifest manifest_from(const Json& fields) {
  Manifest manifest{.step = fields.at("step"),
                    .world_size = fields.at("world_size"),
                    .step_seconds = fields.at("step_seconds"),
                    .config = fields.at("config")};
  if (const Json& score = fields.at("score"); !score.is_null())
    manifest.score = {score.at("name"), score.at("value"), score.at("lower_is_better")};
  return manifest;
}

// The checksum is of the text before it, so checking it does not depend on how numbers are printed.
constexpr std::string_view kOwnChecksumKey = ",\n  \"crc32\": ";

std::string sealed(std::string_view body) {
  return strf("{}{}\"{}\"\n}}\n", body, kOwnChecksumKey, checksum(body));
}

std::string write_manifest(const StoredCheckpoint& checkpoint) {
  Json fields = fields_of(checkpoint.manifest);
  fields["files"] = Json::object();
  for (const auto& [name, content] : checkpoint.files)
    fields["files"][name] = {{"bytes", content.size()}, {"crc32", checksum(content)}};
  const std::string text = to_text(fields, 2);
  return sealed(std::string_view(text).substr(0, text.rfind('\n')));
}

/// Throws Damaged, or InputError for a newer format.
Json read_manifest(const fs::path& folder) {
  const std::optional<std::string> text = try_read_file(folder / kManifestName, 64 << 20);
  if (!text) throw Damaged(strf("{} cannot be read", kManifestName));
  Json fields = Json::parse(*text, nullptr, /*allow_exceptions=*/false);
  if (fields.contains("format_version") && fields["format_version"].is_number() &&
      fields["format_version"] > kCheckpointFormatVersion) {
    throw InputError(strf(
        "the checkpoint {} has format version {}, and this dtrain reads up to {}; upgrade dtrain",
        in_quotes(shown_path(folder)), to_text(fields["format_version"]),
        kCheckpointFormatVersion));
  }
  if (*text != sealed(std::string_view(*text).substr(0, text->rfind(kOwnChecksumKey))))
    throw Damaged(strf("{} is cut short or altered", kManifestName));
  return fields;
}

StoredCheckpoint read_checkpoint(const fs::path& folder) {
  try {
    const Json fields = read_manifest(folder);
    StoredCheckpoint checkpoint{manifest_from(fields)};
    for (const auto& [name, expected] : fields.at("files").items()) {
      std::string content = read_file(folder / fs::path(name).filename());
      if (expected.at("bytes") != content.size())
        throw Damaged(strf("{} has {} bytes, not {}", printable(name), content.size(),
                           to_text(expected["bytes"])));
      if (expected.at("crc32") != checksum(content))
        throw Damaged(printable(name) + " has been altered");
      checkpoint.files[name] = std::move(content);
    }
    return checkpoint;
  } catch (const Json::exception&) {
    throw Damaged(strf("{} lacks a field", kManifestName));
  } catch (const std::system_error& error) {
    throw Damaged(error.what());
  }
}

std::optional<Score> score_of(const fs::path& folder) {
  try {
    return manifest_from(read_manifest(folder)).score;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

fs::path with_suffix(const fs::path& path, std::string_view suffix) {
  return strf("{}{}", path.native(), suffix);
}

// The name goes first, so that half a checkpoint is never taken for a damaged one.
void discard(const fs::path& folder) {
  std::error_code error;
  fs::rename(folder, with_suffix(folder, kUnfinished), error);
  if (!error) fs::remove_all(with_suffix(folder, kUnfinished), error);
}

}  // namespace

std::string Manifest::to_json() const { return to_text(fields_of(*this)); }
Manifest Manifest::from_json(const std::string& text) { return manifest_from(Json::parse(text)); }

fs::path CheckpointFolder::path_of(std::int64_t step) const {
  return root_ / strf("{}{:08}", kStepPrefix, step);
}

std::map<std::int64_t, fs::path, std::greater<>> CheckpointFolder::list() const {
  std::map<std::int64_t, fs::path, std::greater<>> found;
  for (const fs::path& entry : list_directory(root_)) {
    const std::string name = entry.filename();
    const auto step =
        name.starts_with(kStepPrefix) ? to_integer(name.substr(kStepPrefix.size())) : std::nullopt;
    if (step) found[*step] = entry;
  }
  return found;
}

void CheckpointFolder::write(const StoredCheckpoint& checkpoint, std::int64_t keep) const {
  std::error_code error;
  for (const fs::path& entry : list_directory(root_)) {
    if (entry.filename().native().starts_with(kStepPrefix) && entry.extension() == kUnfinished)
      fs::remove_all(entry, error);
  }
  const fs::path target = path_of(checkpoint.manifest.step);
  const fs::path partial = with_suffix(target, std::string(".new") + kUnfinished);
  try {
    if (fs::create_directories(partial, error); error)
      throw std::system_error(error, "cannot create " + printable(partial.native()));
    for (const auto& [name, content] : checkpoint.files)
      replace_file(partial / name, content, Durability::kPowerLoss);
    replace_file(partial / kManifestName, write_manifest(checkpoint), Durability::kPowerLoss);
    sync_directory(partial);
    discard(target);  // only a damaged one can be there
    fs::rename(partial, target);
  } catch (const std::system_error&) {
    fs::remove_all(partial, error);
    throw;
  }
  sync_directory(root_);
  sync_directory(root_ / "..");
  prune(checkpoint.manifest, keep);
}

void CheckpointFolder::prune(const Manifest& latest, std::int64_t keep) const {
  auto all = list();
  std::erase_if(all, [&](const auto& entry) { return entry.first > latest.step; });
  // The latest score decides what is compared, and of equal ones the later wins.
  std::optional<Score> best;
  std::int64_t best_step = -1;
  for (const auto& [step, folder] : all) {
    const std::optional<Score> score = score_of(folder);
    if (!score || (best && score->name != best->name)) continue;
    if (best && (best->lower_is_better ? score->value >= best->value : score->value <= best->value))
      continue;
    best = score;
    best_step = step;
  }
  for (const auto& [step, folder] : all) {
    if (keep-- <= 0 && step != best_step) discard(folder);
  }
}

std::optional<StoredCheckpoint> CheckpointFolder::read_latest(
    std::int64_t after_step, const std::function<void(const std::string&)>& warn) const {
  std::optional<StoredCheckpoint> found;
  std::vector<fs::path> damaged;
  std::vector<std::string> complaints;
  for (const auto& [step, folder] : list()) {
    if (found || step <= after_step) break;
    try {
      found = read_checkpoint(folder);
    } catch (const Damaged& damage) {
      damaged.push_back(folder);
      complaints.push_back(
          strf("the checkpoint {} is damaged: {}", in_quotes(shown_path(folder)), damage.what()));
    }
  }
  if (!found && after_step == 0 && !damaged.empty()) {
    throw InputError(
        strf("{}; there is no earlier one, so restore it, or move it away to start over",
             join(complaints, "; ")));
  }
  for (std::size_t i = 0; i < damaged.size(); ++i) {
    warn(strf("{}; falling back to step {}", complaints[i],
              found ? found->manifest.step : after_step));
    std::error_code ignored;
    fs::rename(damaged[i], with_suffix(damaged[i], ".damaged"), ignored);
  }
  return found;
}

}  // namespace dtrain::formats
