#include "runtime/checkpoint/folder.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdio>

#include "dtrain/error.h"
#include "dtrain/formats/safetensors_header.h"
#include "dtrain/random_id.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/reader.h"

namespace dtrain::runtime {
namespace {

constexpr std::string_view kStepPrefix = "step-";
constexpr const char* kBestName = "best";
constexpr const char* kUnfinished = ".partial";

fs::path with_suffix(const fs::path& path, std::string_view suffix) {
  return strf("{}{}", path.native(), suffix);
}

void check(const std::error_code& error, std::string_view verb, const fs::path& path) {
  if (error) throw std::system_error(error, strf("cannot {} {}", verb, printable(path.native())));
}

Manifest read_manifest(const fs::path& checkpoint) {
  const fs::path file = checkpoint / kManifestName;
  if (!is_present(file)) throw DamagedCheckpoint(strf("{} is missing", kManifestName));
  try {
    return parse_manifest(read_file(file));
  } catch (const InputError& error) {
    throw InputError(strf("the checkpoint {} {}", in_quotes(shown_path(checkpoint)), error.what()));
  }
}

// Format 1 has a file of whole tensors for each tracked thing, and one checksum for each file.
void index_format_1(const fs::path& checkpoint, Manifest& manifest) {
  LocalFiles files(checkpoint);
  for (auto& [name, expected] : manifest.files) {
    Checksummer checksums(expected.bytes);
    std::string block;
    for (std::uint64_t done = 0; done < expected.bytes; done += block.size()) {
      block.resize(std::min<std::uint64_t>(expected.bytes - done, 1 << 20));
      files.read(name, done, block);
      checksums.add(block);
    }
    if (checksums.result().whole != expected.whole)
      throw DamagedCheckpoint(printable(name) + " has been altered");
    expected = checksums.result();

    const MappedFile content(checkpoint / name);
    for (const auto& [key, array] : formats::parse_safetensors(content.bytes(), name).arrays) {
      const TensorType type{array.element, array.shape};
      manifest.tensors[strf("{}/{}", fs::path(name).stem().native(), key)] = {
          type, {{name, array.offset, Region::all_of(type)}}};
    }
  }
}

/// The latest score decides what is compared, and of equal ones the later wins.
std::optional<CheckpointFolder::Entry> find_best(const std::vector<CheckpointFolder::Entry>& all) {
  std::optional<CheckpointFolder::Entry> found;
  std::optional<Score> best;
  for (const auto& entry : all) {
    std::optional<Score> score;
    try {
      score = read_manifest(entry.path).info.score;
    } catch (const DamagedCheckpoint&) {
      continue;
    }
    if (!score || (best && score->name != best->name)) continue;
    if (best && (best->lower_is_better ? score->value >= best->value : score->value <= best->value))
      continue;
    best = score;
    found = entry;
  }
  return found;
}

// The name goes first, so that half a checkpoint is never taken for a damaged one.
void discard(const fs::path& checkpoint) {
  std::error_code error;
  fs::rename(checkpoint, with_suffix(checkpoint, kUnfinished), error);
  if (!error) fs::remove_all(with_suffix(checkpoint, kUnfinished), error);
}

}  // namespace

Manifest open_checkpoint(const fs::path& path) {
  Manifest manifest = read_manifest(path);
  for (const auto& [name, expected] : manifest.files) {
    if (!is_present(path / name)) throw DamagedCheckpoint(printable(name) + " is missing");
    std::error_code error;
    const std::uint64_t bytes = fs::file_size(path / name, error);
    check(error, "read", path / name);
    if (bytes != expected.bytes)
      throw DamagedCheckpoint(
          strf("{} has {} bytes, not {}", printable(name), bytes, expected.bytes));
  }
  if (manifest.format_version == 1) index_format_1(path, manifest);
  return manifest;
}

std::optional<std::uint32_t> identify_checkpoint(const fs::path& path) {
  const std::optional<std::string> text = try_read_file(path / kManifestName);
  return text ? std::optional(crc32_of(*text)) : std::nullopt;
}

fs::path CheckpointFolder::path_of(std::int64_t step) const {
  return root_ / strf("{}{:08}", kStepPrefix, step);
}

std::vector<CheckpointFolder::Entry> CheckpointFolder::list() const {
  std::vector<Entry> found;
  for (const fs::path& entry : read_directory(root_)) {
    const std::string name = entry.filename();
    if (!name.starts_with(kStepPrefix)) continue;
    if (const auto step = to_integer(name.substr(kStepPrefix.size())))
      found.push_back({*step, entry});
  }
  std::ranges::sort(found, std::greater(), &Entry::step);
  return found;
}

fs::path CheckpointFolder::begin(std::int64_t step) const {
  std::error_code error;
  for (const fs::path& entry : list_directory(root_)) {
    if (entry.filename().native().starts_with(kStepPrefix) && entry.extension() == kUnfinished)
      fs::remove_all(entry, error);
  }
  fs::path staging = with_suffix(path_of(step), "." + random_id() + kUnfinished);
  fs::create_directories(staging, error);
  check(error, "create", staging);
  return staging;
}

void CheckpointFolder::publish(const fs::path& staging, const Manifest& manifest) const {
  replace_file(staging / kManifestName, write_manifest(manifest), Durability::kPowerLoss);
  sync_directory(staging);
  const fs::path target = path_of(manifest.info.step);
  std::error_code error;
  // A step that is saved again swaps places with the old one, so that it is never absent.
  const bool is_swapped = is_present(target) && ::renameat2(AT_FDCWD, staging.c_str(), AT_FDCWD,
                                                            target.c_str(), RENAME_EXCHANGE) == 0;
  if (!is_swapped) {
    discard(target);
    fs::rename(staging, target, error);
    check(error, "create", target);
  }
  sync_directory(root_);
  sync_directory(root_ / "..");
  if (is_swapped) fs::remove_all(staging, error);
}

void CheckpointFolder::write(std::int64_t step,
                             const std::function<Manifest(const fs::path&)>& fill) const {
  const fs::path staging = begin(step);
  try {
    publish(staging, fill(staging));
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove_all(staging, ignored);
    throw;
  }
}

void CheckpointFolder::keep_only(std::int64_t step) const {
  for (const Entry& entry : list()) {
    if (entry.step != step) discard(entry.path);
  }
}

void CheckpointFolder::prune(std::int64_t step, std::int64_t keep) const {
  std::vector<Entry> all = list();
  std::erase_if(all, [&](const Entry& entry) { return entry.step > step; });
  const std::optional<Entry> best = find_best(all);
  link_best(best);
  for (const Entry& entry : all) {
    if (keep-- <= 0 && (!best || entry.step != best->step)) discard(entry.path);
  }
}

void CheckpointFolder::link_best(const std::optional<Entry>& best) const {
  const fs::path link = root_ / kBestName;
  std::error_code error;
  const fs::path current = fs::read_symlink(link, error);
  if (!best) {
    if (!current.empty()) fs::remove(link, error);
    return;
  }
  if (current == best->path.filename()) return;
  const fs::path fresh = with_suffix(link, kUnfinished);
  fs::remove(fresh, error);
  fs::create_directory_symlink(best->path.filename(), fresh, error);
  // Some file systems have no links, and their checkpoints must be pruned all the same.
  if (error == std::errc::operation_not_permitted || error == std::errc::operation_not_supported ||
      error == std::errc::function_not_supported)
    return;
  check(error, "create", link);
  // A folder in this place is the user's own, or comes from a copy that followed the link.
  if (fs::is_directory(fs::symlink_status(link, error)))
    fs::rename(link, with_suffix(link, "." + random_id()), error);
  fs::rename(fresh, link, error);
  check(error, "create", link);
  sync_directory(root_);
}

void CheckpointFolder::set_aside(const fs::path& checkpoint) const {
  std::error_code ignored;
  const fs::path aside = with_suffix(checkpoint, ".damaged");
  fs::remove_all(aside, ignored);
  fs::rename(checkpoint, aside, ignored);
  if (fs::read_symlink(root_ / kBestName, ignored) == checkpoint.filename())
    fs::remove(root_ / kBestName, ignored);
}

}  // namespace dtrain::runtime
