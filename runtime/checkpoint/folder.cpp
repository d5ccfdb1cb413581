#include "runtime/checkpoint/folder.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdio>
#include <set>

#include "dtrain/error.h"
#include "dtrain/formats/safetensors_header.h"
#include "dtrain/random_id.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/rank_file.h"
#include "runtime/checkpoint/reader.h"

namespace dtrain::runtime {
namespace {

constexpr std::string_view kStepPrefix = "step-";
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

std::string name_of_step(std::int64_t step) { return strf("{}{:08}", kStepPrefix, step); }

/// The step, and what follows it, if the name begins exactly as ours do.
std::optional<std::pair<std::int64_t, std::string>> parse_name(const std::string& name) {
  const std::string stem = name.substr(0, name.find('.'));
  const auto step = to_integer(stem.substr(std::min(stem.size(), kStepPrefix.size())));
  if (!step || name_of_step(*step) != stem) return std::nullopt;
  return std::pair(*step, name.substr(stem.size()));
}

/// Whether dtrain wrote that folder, even if it has been damaged since. Throws std::system_error.
bool is_our_checkpoint(const fs::path& folder) {
  constexpr std::size_t kHeadBytes = 4096;
  const auto begins_with = [&](const std::string& name, std::string_view mark) {
    return is_present(folder / name) && contains(read_file(folder / name, kHeadBytes), mark);
  };
  if (is_present(folder) && !fs::is_directory(folder)) return false;
  if (begins_with(kManifestName, "\"step_seconds\":")) return true;
  return begins_with(rank_file_name(0), "\"pieces\"") ||
         begins_with(rank_file_name(1), "\"pieces\"");
}

/// The files of a checkpoint that are ours, if the user has put others beside them.
std::optional<std::vector<fs::path>> own_files_among_others(const fs::path& checkpoint) {
  std::vector<fs::path> files{checkpoint / kManifestName};
  try {
    for (const auto& file : read_manifest(checkpoint).files)
      files.push_back(checkpoint / file.first);
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
  const std::set<fs::path> own(files.begin(), files.end());
  const bool has_others = std::ranges::any_of(
      list_directory(checkpoint), [&](const fs::path& entry) { return !own.contains(entry); });
  return has_others ? std::optional(files) : std::nullopt;
}

fs::path unfinished_name(const fs::path& checkpoint) {
  return with_suffix(checkpoint.parent_path() / checkpoint.stem(), "." + random_id() + kUnfinished);
}

bool is_unfinished(const fs::path& entry) {
  const auto name = parse_name(entry.filename());
  const std::string random = entry.stem().extension();
  return name && name->second == random + kUnfinished && random.size() == random_id().size() + 1;
}

// The name goes first, so that half a checkpoint is never taken for a damaged one.
void discard(const fs::path& checkpoint) {
  std::error_code error;
  if (const auto files = own_files_among_others(checkpoint)) {
    for (const fs::path& file : *files) fs::remove(file, error);
    return;
  }
  const fs::path unfinished = unfinished_name(checkpoint);
  fs::rename(checkpoint, unfinished, error);
  if (!error) fs::remove_all(unfinished, error);
}

std::string moved_note(const fs::path& taken, const fs::path& instead) {
  return strf("{} is not dtrain's, so that goes to {}", in_quotes(shown_path(taken)),
              in_quotes(shown_path(instead)));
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
  return own_place(root_ / name_of_step(step));
}

std::vector<CheckpointFolder::Entry> CheckpointFolder::list() const {
  std::vector<Entry> found;
  for (const fs::path& entry : read_directory(root_)) {
    const auto name = parse_name(entry.filename());
    if (!name || !(name->second.empty() || entry == other_place(root_ / entry.stem()))) continue;
    try {
      if (!is_our_checkpoint(entry)) continue;
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // It may well be ours. Reading it will say what is wrong, and nothing is pruned meanwhile.
    }
    found.push_back({name->first, entry});
  }
  std::ranges::sort(found, std::greater(), &Entry::step);
  return found;
}

std::optional<fs::path> CheckpointFolder::latest_to_read() const {
  const std::vector<Entry> all = list();
  const fs::path apart = root_ / kAfterLoopName;
  const std::vector<Entry> after =
      fs::is_directory(apart) ? CheckpointFolder(apart).list() : std::vector<Entry>();
  if (!after.empty() && (all.empty() || after[0].step >= all[0].step)) return after[0].path;
  return all.empty() ? std::nullopt : std::optional(all[0].path);
}

std::optional<fs::path> latest_checkpoint_in(const fs::path& place) {
  const auto trainings = RunDirectory(place).trainings();
  std::vector<fs::path> folders{fs::absolute(place)};
  for (const auto& training : trainings) folders.insert(folders.begin() + 1, training.folder);
  folders.push_back(RunDirectory(place).checkpoints());
  for (const fs::path& folder : folders) {
    if (!fs::is_directory(folder)) continue;
    if (auto latest = CheckpointFolder(folder).latest_to_read()) return latest;
  }
  return std::nullopt;
}

fs::path CheckpointFolder::begin(std::int64_t step) const {
  std::error_code error;
  for (const fs::path& entry : list_directory(root_)) {
    if (is_unfinished(entry)) fs::remove_all(entry, error);
  }
  fs::path staging = unfinished_name(root_ / name_of_step(step));
  fs::create_directories(staging, error);
  check(error, "create", staging);
  return staging;
}

std::string CheckpointFolder::publish(const fs::path& staging, const Manifest& manifest) const {
  replace_file(staging / kManifestName, write_manifest(manifest), Durability::kPowerLoss);
  sync_directory(staging);
  const fs::path usual = root_ / name_of_step(manifest.info.step);
  fs::path target = path_of(manifest.info.step);
  const bool was_ours = is_our_checkpoint(target);
  const bool is_taken = is_present(target) && (!was_ours || own_files_among_others(target));
  const fs::path old = std::exchange(target, is_taken ? other_place(usual) : target);
  std::error_code error;
  // A step that is saved again swaps places with the old one, so that it is never absent.
  const bool is_swapped =
      was_ours && !is_taken &&
      ::renameat2(AT_FDCWD, staging.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0;
  if (!is_swapped) {
    if (was_ours && !is_taken) discard(target);
    fs::rename(staging, target, error);
    check(error, "create", target);
  }
  sync_directory(root_);
  sync_directory(root_ / "..");
  if (is_swapped) fs::remove_all(staging, error);
  if (was_ours && is_taken) discard(old);
  return is_taken ? moved_note(usual, target) : "";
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

std::string CheckpointFolder::prune(std::int64_t step, std::int64_t keep) const {
  std::vector<Entry> all = list();
  std::erase_if(all, [&](const Entry& entry) { return entry.step > step; });
  const std::optional<Entry> best = find_best(all);
  const std::string note = link_best(best);
  for (const Entry& entry : all) {
    if (keep-- <= 0 && (!best || entry.step != best->step)) discard(entry.path);
  }
  return note;
}

std::string CheckpointFolder::link_best(const std::optional<Entry>& best) const {
  if (!best) return "";
  fs::path link = best_in(root_);
  std::error_code error;
  const fs::path current = fs::read_symlink(link, error);
  if (current == best->path.filename()) return "";
  // A checkpoint in this place comes from a copy that followed the link.
  const bool is_copy = current.empty() && is_our_checkpoint(link);
  const bool is_ours =
      is_copy || (parse_name(current) && (!fs::exists(link, error) || is_our_checkpoint(link)));
  const bool is_taken = !is_ours && fs::exists(fs::symlink_status(link, error));
  const fs::path usual = std::exchange(link, is_taken ? other_place(link) : link);
  const fs::path fresh = unfinished_name(best->path);
  fs::create_directory_symlink(best->path.filename(), fresh, error);
  // Some file systems have no links, and their checkpoints must be pruned all the same.
  if (error == std::errc::operation_not_permitted || error == std::errc::operation_not_supported ||
      error == std::errc::function_not_supported)
    return "";
  check(error, "create", link);
  if (is_copy) fs::rename(link, with_suffix(link, "." + random_id()), error);
  fs::rename(fresh, link, error);
  check(error, "create", link);
  sync_directory(root_);
  return is_taken ? moved_note(usual, link) : "";
}

void CheckpointFolder::set_aside(const fs::path& checkpoint) const {
  std::error_code ignored;
  fs::path aside = with_suffix(checkpoint, ".damaged");
  if (fs::exists(aside, ignored)) aside = with_suffix(checkpoint, "." + random_id() + ".damaged");
  fs::rename(checkpoint, aside, ignored);
  if (const fs::path link = best_in(root_);
      fs::read_symlink(link, ignored) == checkpoint.filename())
    fs::remove(link, ignored);
}

}  // namespace dtrain::runtime
