#include "runtime/transfer/shelf.h"

#include <fcntl.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "dtrain/run_directory.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/ipc/digest.h"

namespace dtrain::runtime {
namespace {

constexpr std::size_t kKeyDigits = 16;

bool is_key(std::string_view text) {
  return text.size() == kKeyDigits &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// A rank may cut the file at any moment, which rules out mapping it.
std::string read_from(const fs::path& file, std::uint64_t position) {
  if (!is_present(file)) return "";
  std::string text(std::max(fs::file_size(file), position) - position, '\0');
  text.resize(read_at(open_file(file, O_RDONLY).get(), position, text, file));
  return text;
}

}  // namespace

std::string SharedText::from(std::uint64_t position) const {
  std::string text;
  for (; position < size_; position += kBlockBytes - (position % kBlockBytes))
    text.append(*blocks_[position / kBlockBytes], position % kBlockBytes);
  return text;
}

void SharedText::replace_from(std::uint64_t position, std::string_view end) {
  position = std::min(position, size_);
  const std::uint64_t kept = position % kBlockBytes;
  const std::string rest = from(position - kept).substr(0, kept).append(end);
  blocks_.resize(position / kBlockBytes);
  for (std::size_t at = 0; at < rest.size(); at += kBlockBytes)
    blocks_.push_back(std::make_shared<std::string>(rest, at, kBlockBytes));
  size_ = position + end.size();
}

std::string within_run(const fs::path& folder, const fs::path& run_dir) {
  const fs::path relative = folder.lexically_relative(run_dir.lexically_normal());
  return relative.empty() || *relative.begin() == ".." ? "" : relative.native();
}

std::string key_of_folder(const fs::path& folder, const fs::path& run_dir) {
  const std::string relative = within_run(folder, run_dir);
  return digest_of(relative.empty() ? folder.native() : relative).substr(0, kKeyDigits);
}

void Shelf::note_metrics(const fs::path& folder, const fs::path& metrics) {
  const std::scoped_lock lock(mutex_);
  metrics_folders_[folder] = metrics;
}

fs::path Shelf::metrics_of(const fs::path& folder) const {
  std::unique_lock lock(mutex_);
  const bool is_of_a_fold = within_run(folder, run_dir_).starts_with("fold-");
  const RunDirectory logs(metrics_folders_.contains(folder) ? metrics_folders_.at(folder)
                          : is_of_a_fold                    ? folder.parent_path()
                                                            : run_dir_);
  lock.unlock();
  return logs.metrics();
}

void Shelf::move_to(const fs::path& run_dir) {
  const fs::path usual = RunDirectory(run_dir).checkpoints().lexically_normal();
  const std::scoped_lock lock(mutex_);
  run_dir_ = run_dir;
  folders_.try_emplace(key_of_folder(usual, run_dir), Folder{usual, /*is_trusted=*/true});
}

void Shelf::note_folder(const std::string& key, const fs::path& folder, bool is_home) {
  const std::scoped_lock lock(mutex_);
  Folder& known = folders_[key];
  if (is_home) {
    known = {folder, /*is_trusted=*/true};
  } else if (!known.is_trusted) {
    known = {folder, !within_run(folder, run_dir_).empty()};
  }
}

void Shelf::put(SnapshotPart part) {
  const std::scoped_lock lock(mutex_);
  const auto same = std::ranges::find_if(parts_, [&](const SnapshotPart& one) {
    return one.id == part.id && one.files.contains(part.files.begin()->first);
  });
  if (same == parts_.end()) return parts_.push_back(std::move(part));
  if (part.has_shared && !same->has_shared) *same = std::move(part);
}

std::optional<SnapshotPart> Shelf::find(const SnapshotId& id, int rank) const {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(
      parts_, [&](const SnapshotPart& part) { return part.id == id && part.files.contains(rank); });
  return found == parts_.end() ? std::nullopt : std::optional(*found);
}

std::vector<SnapshotId> Shelf::remove_if(const std::function<bool(const SnapshotId&)>& matches) {
  const std::scoped_lock lock(mutex_);
  std::vector<SnapshotId> own;
  MemoryFiles freed;
  std::erase_if(parts_, [&](const SnapshotPart& part) {
    if (!matches(part.id)) return false;
    if (part.is_own) own.push_back(part.id);
    for (const auto& [rank, files] : part.files) {
      if (const std::string id = FileName{rank}.id(); !part.is_own) freed[id] = files.at(id);
    }
    return true;
  });
  if (!freed.empty()) used_memory_ = std::move(freed);
  if (parts_.empty()) used_memory_.clear();
  return own;
}

std::vector<HeldPart> Shelf::list_parts() const {
  const std::scoped_lock lock(mutex_);
  std::vector<HeldPart> listed;
  for (const SnapshotPart& part : parts_) {
    const std::chrono::duration<double> age = std::chrono::steady_clock::now() - part.taken_at;
    listed.push_back({part.id,
                      part.attempt,
                      part.info.step,
                      part.info.world_size,
                      {},
                      part.has_shared,
                      age.count()});
    for (const auto& file : part.files) listed.back().ranks.push_back(file.first);
  }
  return listed;
}

std::shared_ptr<MemoryFile> Shelf::find_frozen(const SnapshotPart& part,
                                               const std::string& id) const {
  const FileName name = FileName::parse(id).value();
  const std::scoped_lock lock(mutex_);
  for (const SnapshotPart& earlier : parts_) {
    const auto files = earlier.files.find(name.rank);
    if (!name.frozen.empty() && !earlier.is_own && earlier.has_shared == part.has_shared &&
        earlier.id.folder() == part.id.folder() && files != earlier.files.end() &&
        files->second.contains(id))
      return files->second.at(id);
  }
  return nullptr;
}

std::shared_ptr<MemoryFile> Shelf::take_memory(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  const auto used = used_memory_.extract(id);
  // Another owner is a thread that still serves the earlier content.
  if (used && used.mapped().use_count() == 1) return used.mapped();
  return std::make_shared<MemoryFile>("dtrain-copy", "");
}

fs::path Shelf::run_dir() const {
  const std::scoped_lock lock(mutex_);
  return run_dir_;
}

fs::path Shelf::copies_folder(const std::string& key) const {
  if (!is_key(key)) throw std::invalid_argument("a peer has named a folder that is no key");
  return RunDirectory(run_dir()).copies() / key;
}

std::optional<fs::path> Shelf::ranks_folder(const std::string& key) const {
  const std::scoped_lock lock(mutex_);
  return folders_.contains(key) ? std::optional(folders_.at(key).path) : std::nullopt;
}

fs::path Shelf::own_folder(const std::string& key) const { return folders_of(key).front(); }

std::vector<fs::path> Shelf::folders_of(const std::string& key) const {
  std::vector<fs::path> folders{copies_folder(key)};
  const std::scoped_lock lock(mutex_);
  if (folders_.contains(key) && folders_.at(key).is_trusted)
    folders.insert(folders.begin(), folders_.at(key).path);
  return folders;
}

std::vector<HeldCheckpoint> Shelf::list_checkpoints() const {
  std::set<std::string> keys;
  for (const fs::path& entry : read_directory(RunDirectory(run_dir()).copies())) {
    if (is_key(entry.filename().native())) keys.insert(entry.filename());
  }
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& folder : folders_) keys.insert(folder.first);
  }
  std::vector<HeldCheckpoint> listed;
  for (const std::string& key : keys) {
    for (const fs::path& folder : folders_of(key)) {
      const auto entries = CheckpointFolder(folder).list();
      if (!entries.empty()) listed.push_back({key, entries[0].step});
    }
  }
  return listed;
}

std::optional<fs::path> Shelf::find_checkpoint(const HeldCheckpoint& checkpoint) const {
  for (const fs::path& folder : folders_of(checkpoint.folder)) {
    fs::path path = CheckpointFolder(folder).path_of(checkpoint.step);
    if (is_present(path / kManifestName)) return path;
  }
  return std::nullopt;
}

SharedText Shelf::find_metrics(const SnapshotPart& part) const {
  const std::scoped_lock lock(mutex_);
  for (const SnapshotPart& earlier : parts_ | std::views::reverse) {
    if (earlier.metrics && earlier.id.series == part.id.series && earlier.attempt == part.attempt)
      return *earlier.metrics;
  }
  return {};
}

std::string Shelf::read_metrics(const SnapshotPart& part, std::uint64_t position) const {
  if (part.metrics) return part.metrics->from(position);
  return read_from(metrics_of(own_folder(part.id.folder())), position);
}

std::string Shelf::read_metrics(const fs::path& checkpoint) const {
  return read_from(metrics_beside(checkpoint.parent_path()), 0);
}

fs::path Shelf::metrics_beside(const fs::path& folder) const {
  const bool is_copy = folder.parent_path() == RunDirectory(run_dir()).copies();
  return is_copy ? RunDirectory(folder).metrics() : metrics_of(folder);
}

}  // namespace dtrain::runtime
