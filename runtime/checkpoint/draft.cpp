#include "runtime/checkpoint/draft.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "dtrain/random_id.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"

namespace dtrain::runtime {
namespace {

// Reading a frozen file again may take one part in so many of the time.
constexpr int kCheckBudget = 100;

std::string id_of(const fs::path& file) { return FileName::parse(file.filename()).value().id(); }

bool has_bytes_of(const fs::path& path, const StoredFile& expected) {
  const UniqueFd file = open_file(path, O_RDONLY);
  // It is the disk that is in doubt, and not the cache.
  ::posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  std::string block(1 << 20, '\0');
  std::uint64_t bytes = 0;
  std::uint32_t sum = 0;
  while (const std::size_t count = read_at(file.get(), bytes, block, path)) {
    sum = crc32_of({block.data(), count}, sum);
    bytes += count;
  }
  return bytes == expected.bytes && sum == expected.crc32;
}

std::map<std::string, StoredFile> files_of_latest(const CheckpointFolder& folder) {
  try {
    for (const CheckpointFolder::Entry& latest : folder.list()) {
      std::map<std::string, StoredFile> files = read_manifest(latest.path).files;
      for (auto& [id, file] : files)
        file.path = (latest.path.filename() / file.path).lexically_normal();
      return files;
    }
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): all is then written anew
  }
  return {};
}

}  // namespace

bool FrozenChecks::is_sound(const fs::path& path, const StoredFile& expected) try {
  const fs::file_time_type changed = fs::last_write_time(path);
  const Clock::time_point began = Clock::now();
  {
    const std::scoped_lock lock(mutex_);
    const auto last = checks_.find(id_of(path));
    if (last != checks_.end() && last->second.changed == changed && began < last->second.next)
      return true;
  }
  if (!has_bytes_of(path, expected)) return false;
  note(path, Clock::now() - began);
  return true;
} catch (const std::system_error&) {
  return false;
}

// Until it has been read once, a byte is taken to need a nanosecond.
void FrozenChecks::note_written(const fs::path& path) {
  note(path, std::chrono::nanoseconds(fs::file_size(path)));
}

void FrozenChecks::note(const fs::path& path, Clock::duration reading) {
  const Check check{fs::last_write_time(path), Clock::now() + (kCheckBudget * reading)};
  const std::scoped_lock lock(mutex_);
  checks_[id_of(path)] = check;
}

std::string DraftPlace::name_for(const std::string& id) const {
  std::optional<FileName> name = FileName::parse(id);
  if (!name) throw std::invalid_argument(in_quotes(id) + " is not a rank's file");
  name->suffix = suffix;
  return name->text();
}

Draft::Draft(CheckpointFolder folder, std::int64_t step, std::shared_ptr<FrozenChecks> checks)
    : folder_(std::move(folder)), checks_(std::move(checks)) {
  folder_.sweep();
  std::tie(path_, note_) = folder_.place_for(step);
  const std::string id = random_id();
  const bool is_fresh = read_directory(path_).empty();
  place_ = {path_.filename(), kMarkerPrefix + id, is_fresh ? "" : id.substr(0, 8)};
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) throw std::system_error(error, "cannot create " + printable(path_.native()));
  try {
    open_file(path_ / place_.marker, O_WRONLY | O_CREAT);
  } catch (const std::system_error&) {
    ::rmdir(path_.c_str());
    throw;
  }
}

Draft::~Draft() {
  // Without the marker, a later save has taken over the folder.
  if (std::error_code ignored; !needs_sweeping_ || !fs::exists(path_ / place_.marker, ignored))
    return;
  try {
    folder_.sweep();
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): the next save tries again
  }
}

std::optional<StoredFile> Draft::reuse(const std::string& id) {
  const std::string name = place_.name_for(id);
  std::unique_lock lock(mutex_);
  if (FileName::parse(id).value().frozen.empty()) return std::nullopt;
  if (!earlier_) earlier_ = files_of_latest(folder_);
  const auto earlier = earlier_->find(id);
  if (earlier == earlier_->end()) return std::nullopt;
  StoredFile file = earlier->second;
  lock.unlock();

  const fs::path source = folder_.root() / file.path;
  const bool is_sound = checks_->is_sound(source, file);
  if (is_sound) {
    const bool is_linked =
        source.parent_path() != path_ && ::link(source.c_str(), (path_ / name).c_str()) == 0;
    file.path = is_linked ? name : source.lexically_relative(path_).native();
  }
  lock.lock();
  if (is_sound) {
    reused_.push_back(id);
    return file;
  }
  note_ = strf(
      "{} has been altered or lost, so it is written anew; earlier checkpoints that share "
      "it are damaged",
      in_quotes(shown_path(source)));
  return std::nullopt;
}

std::string Draft::commit(const Manifest& manifest) {
  const std::string text = write_manifest(manifest);
  for (const auto& [id, file] : manifest.files) {
    if (!FileName::parse(id).value().frozen.empty() && std::ranges::count(reused_, id) == 0)
      checks_->note_written(path_ / file.path);
  }
  if (!is_present(path_ / place_.marker))
    throw std::runtime_error("another save has taken over " + in_quotes(shown_path(path_)));
  // The files' names must be on the disk before the manifest's is.
  sync_directory(path_);
  const std::vector<fs::path> replaced = files_of_format_1(path_);
  // The error names only the folder, or the user would take a failing disk for damage.
  std::error_code error;
  if (fs::exists(path_ / kDamagedName, error)) fs::remove(path_ / kDamagedName, error);
  if (error) throw std::system_error(error, "cannot write " + printable(path_.native()));
  replace_file(path_ / kManifestName, text, Durability::kPowerLoss);
  sync_directory(path_);
  sync_directory(folder_.root());
  sync_directory(folder_.root() / "..");
  std::error_code ignored;
  for (const fs::path& file : replaced) fs::remove(file, ignored);
  needs_sweeping_ = !place_.suffix.empty() || !fs::remove(path_ / place_.marker, ignored);
  return note_;
}

void write_new_file(const fs::path& path, const std::function<void(const ByteSink&)>& produce) {
  const std::string failure = "cannot write " + printable(path.native());
  UniqueFd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file) throw_errno(failure);
  std::uint64_t written = 0;
  produce([&](std::string_view bytes) {
    written += bytes.size();
    if (!may_grow_file_to(written))
      throw std::system_error(EFBIG, std::generic_category(), failure);
    if (const auto error = write_all(file.get(), bytes)) throw std::system_error(error, failure);
  });
  // A network file system may report a full disk only when the file is closed.
  if (::fsync(file.get()) != 0 || ::close(file.release()) != 0) throw_errno(failure);
}

}  // namespace dtrain::runtime
