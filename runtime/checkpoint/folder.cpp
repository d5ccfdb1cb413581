#include "runtime/checkpoint/folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "dtrain/error.h"
#include "dtrain/formats/safetensors_header.h"
#include "dtrain/random_id.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/file_name.h"
#include "runtime/checkpoint/reader.h"

namespace dtrain::runtime {
namespace {

constexpr std::string_view kStepPrefix = "step-";
constexpr const char* kUnfinished = ".partial";
constexpr std::size_t kHeadBytes = 4096;

fs::path with_suffix(const fs::path& path, std::string_view suffix) {
  return strf("{}{}", path.native(), suffix);
}

void check(const std::error_code& error, std::string_view verb, const fs::path& path) {
  if (error) throw std::system_error(error, strf("cannot {} {}", verb, printable(path.native())));
}

// Format 1 has a file of whole tensors for each tracked thing, and one checksum for each file.
void index_format_1(const fs::path& checkpoint, Manifest& manifest) {
  LocalFiles files(checkpoint);
  for (const auto& [name, expected] : manifest.files) {
    Checksummer checksums(expected.bytes);
    std::string block;
    for (std::uint64_t done = 0; done < expected.bytes; done += block.size()) {
      block.resize(std::min<std::uint64_t>(expected.bytes - done, 1 << 20));
      files.read(name, done, block);
      checksums.add(block);
    }
    if (checksums.result().whole != expected.crc32)
      throw DamagedCheckpoint(printable(name) + " has been altered");
    FileIndex& index = manifest.indexes[name] = {checksums.result()};

    const MappedFile content(checkpoint / name);
    for (const auto& [key, array] : formats::parse_safetensors(content.bytes(), name).arrays) {
      const TensorType type{array.element, array.shape};
      index.pieces.push_back(
          {{strf("{}/{}", fs::path(name).stem().native(), key), type, Region::all_of(type)},
           array.offset});
    }
    manifest.add(name, expected, index.pieces);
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
  const auto begins_with = [&](const std::string& name, std::string_view mark) {
    return is_present(folder / name) && contains(read_file(folder / name, kHeadBytes), mark);
  };
  if (is_present(folder) && !fs::is_directory(folder)) return false;
  if (begins_with(kManifestName, "\"step_seconds\":")) return true;
  return begins_with(FileName{0}.text(), "\"pieces\"") ||
         begins_with(FileName{1}.text(), "\"pieces\"");
}

/// Makes an empty file, as far as that is possible.
void leave_file(const fs::path& path) {
  const UniqueFd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
}

bool is_marker(const fs::path& file) {
  const std::string name = file.filename();
  return name.starts_with(kMarkerPrefix) && name.size() == (kMarkerPrefix + random_id()).size();
}

bool has_marker(const fs::path& folder) {
  return std::ranges::any_of(list_directory(folder), is_marker);
}

/// It is known to be damaged, has not been committed, or has been pruned.
bool is_passed_over(const fs::path& folder) {
  return is_present(folder / kDamagedName) ||
         (!is_present(folder / kManifestName) && has_marker(folder));
}

fs::path unfinished_name(const fs::path& checkpoint) {
  return with_suffix(checkpoint.parent_path() / checkpoint.stem(), "." + random_id() + kUnfinished);
}

bool is_unfinished(const fs::path& entry) {
  const auto name = parse_name(entry.filename());
  const std::string random = entry.stem().extension();
  return name && name->second == random + kUnfinished && random.size() == random_id().size() + 1;
}

// The manifest becomes a marker, so that half a checkpoint is never taken for a damaged one. That
// needs no room on a full disk. A sweep then removes the rest.
void discard(const fs::path& checkpoint) {
  const std::vector<fs::path> files = files_of_format_1(checkpoint);
  const fs::path marker = checkpoint / (kMarkerPrefix + random_id());
  std::error_code error;
  fs::rename(checkpoint / kManifestName, marker, error);
  if (error == std::errc::no_such_file_or_directory) leave_file(marker);
  if (error) return;
  for (const fs::path& file : files) fs::remove(file, error);
}

/// The files that the manifests in those folders name. Throws if one cannot be read.
std::set<fs::path> files_in_use(const std::vector<fs::path>& folders) {
  std::set<fs::path> used;
  for (const fs::path& folder : folders) {
    try {
      if (!is_our_checkpoint(folder)) continue;
      for (const auto& [id, file] : read_manifest(folder).files)
        used.insert((folder / file.path).lexically_normal());
    } catch (const DamagedCheckpoint&) {
      continue;
    }
  }
  return used;
}

void remove_markers(const std::vector<fs::path>& files, bool leaves_one) {
  std::error_code ignored;
  for (const fs::path& file : files) {
    if (is_marker(file) && !std::exchange(leaves_one, false)) fs::remove(file, ignored);
  }
}

void remove_if_empty(const fs::path& folder) {
  if (::rmdir(folder.c_str()) == 0 || has_marker(folder)) return;
  // Another node may still be writing, and NFS keeps an open file under a name of its own.
  if (std::ranges::any_of(list_directory(folder), [](const fs::path& file) {
        return FileName::parse(file.filename()) || file.filename().native().starts_with(".nfs");
      }))
    leave_file(folder / (kMarkerPrefix + random_id()));
}

std::string moved_note(const fs::path& taken, const fs::path& instead) {
  return strf("{} is not dtrain's, so that goes to {}", in_quotes(shown_path(taken)),
              in_quotes(shown_path(instead)));
}

}  // namespace

Manifest read_manifest(const fs::path& checkpoint) {
  const fs::path file = checkpoint / kManifestName;
  if (!is_present(file)) throw DamagedCheckpoint(strf("{} is missing", kManifestName));
  try {
    return parse_manifest(read_file(file));
  } catch (const InputError& error) {
    throw InputError(strf("the checkpoint {} {}", in_quotes(shown_path(checkpoint)), error.what()));
  }
}

std::vector<fs::path> files_of_format_1(const fs::path& checkpoint) {
  std::vector<fs::path> files;
  try {
    if (!contains(read_file(checkpoint / kManifestName, kHeadBytes), "\"format_version\": 1,"))
      return {};
    for (const auto& file : read_manifest(checkpoint).files)
      files.push_back(checkpoint / file.first);
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): none is known to be ours
  }
  return files;
}

Manifest open_checkpoint(const fs::path& path) {
  Manifest manifest = read_manifest(path);
  for (const auto& [id, expected] : manifest.files) {
    const std::string& name = expected.path;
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
      if (!is_our_checkpoint(entry) || is_passed_over(entry)) continue;
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // It may well be ours. Reading it will say what is wrong, and nothing is pruned meanwhile.
    }
    found.push_back({name->first, entry});
  }
  std::ranges::sort(found, std::greater(), &Entry::step);
  return found;
}

std::optional<CheckpointFolder::Entry> CheckpointFolder::best() const { return find_best(list()); }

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

std::pair<fs::path, std::string> CheckpointFolder::place_for(std::int64_t step) const {
  const fs::path usual = root_ / name_of_step(step);
  const fs::path place = path_of(step);
  const bool is_free = !is_present(place) || (fs::is_directory(place) && fs::is_empty(place));
  if (is_free || is_our_checkpoint(place) || has_marker(place)) return {place, ""};
  if (place != usual)
    throw std::system_error(EEXIST, std::generic_category(), "cannot create " + shown_path(place));
  return {other_place(usual), moved_note(usual, other_place(usual))};
}

void CheckpointFolder::sweep() const {
  std::error_code ignored;
  std::vector<fs::path> folders;
  for (const fs::path& entry : read_directory(root_)) {
    if (is_unfinished(entry)) {
      fs::remove_all(entry, ignored);
    } else if (parse_name(entry.filename())) {
      folders.push_back(entry);
    }
  }
  std::optional<std::set<fs::path>> used;
  for (const fs::path& folder : folders) {
    if (!has_marker(folder)) continue;
    const bool is_committed = is_present(folder / kManifestName);
    const std::vector<fs::path> files = read_directory(folder);
    bool needs_marker = false;
    for (const fs::path& file : files) {
      const std::optional<FileName> name = FileName::parse(file.filename());
      if (!name && file != with_suffix(folder / kManifestName, kUnfinished)) continue;
      const bool may_be_used = name && (is_committed || !name->frozen.empty());
      if (may_be_used && !used) used = files_in_use(folders);
      const bool is_used = may_be_used && used->contains(file.lexically_normal());
      needs_marker |= is_used ? !is_committed : !fs::remove(file, ignored);
    }
    remove_markers(files, /*leaves_one=*/needs_marker);
    if (!is_committed) remove_if_empty(folder);
  }
}

void CheckpointFolder::keep_only(std::int64_t step) const {
  for (const Entry& entry : list()) {
    if (entry.step != step) discard(entry.path);
  }
  sweep();
}

std::string CheckpointFolder::prune(std::int64_t step, Retention keep) const {
  std::vector<Entry> all = list();
  std::erase_if(all, [&](const Entry& entry) { return entry.step > step; });
  const std::optional<Entry> best = find_best(all);
  const std::string note = link_best(best);
  if (keep.every > 0 && !all.empty()) {
    // A save may come some steps late, where the program could not go on from the step itself.
    const std::int64_t round = all[0].step / keep.every;
    const std::int64_t before = all.size() > 1 ? all[1].step / keep.every : 0;
    if (round > before || all[0].step % keep.every == 0)
      open_file(all[0].path / kKeptName, O_WRONLY | O_CREAT);
  }
  for (const Entry& entry : all) {
    if (keep.latest-- <= 0 && (!best || entry.step != best->step) &&
        !is_present(entry.path / kKeptName))
      discard(entry.path);
  }
  sweep();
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
  leave_file(checkpoint / kDamagedName);
  if (const fs::path link = best_in(root_);
      fs::read_symlink(link, ignored) == checkpoint.filename())
    fs::remove(link, ignored);
}

}  // namespace dtrain::runtime
