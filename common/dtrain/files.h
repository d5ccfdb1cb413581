#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

namespace dtrain {

namespace fs = std::filesystem;

/// Owns a file descriptor.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(other.release()) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    reset(other.release());
    return *this;
  }
  ~UniqueFd() { reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }
  void reset(int fd = -1);

 private:
  int fd_ = -1;
};

/// A file in memory. Other processes of this user open it by `path()` while this one lives, and
/// nothing of it stays behind.
class MemoryFile {
 public:
  /// Throws std::system_error.
  MemoryFile(const std::string& name, std::string_view content);

  int fd() const { return file_.get(); }
  std::string path() const;

  /// Whether `path` leads to a MemoryFile of that name.
  static bool is_named(const fs::path& path, const std::string& name);

 private:
  UniqueFd file_;
};

/// A file's content, read from the disk only as it is touched.
class MappedFile {
 public:
  /// Throws std::system_error.
  explicit MappedFile(const fs::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return {static_cast<const char*>(memory_), size_}; }

 private:
  void* memory_ = nullptr;
  std::size_t size_ = 0;
};

/// Throws std::system_error for the current errno, as "<what>: <reason>".
[[noreturn]] void throw_errno(const std::string& what);

/// open(2) with O_CLOEXEC added. Throws std::system_error.
UniqueFd open_file(const fs::path& path, int flags);

/// Another descriptor for the same file, closed on exec. Throws std::system_error.
UniqueFd duplicate(int fd);

/// Lets this process open as many files as its hard limit allows.
void raise_descriptor_limit();

/// Undoes that, for a child that is about to exec. Does not allocate.
void restore_descriptor_limit();

/// A directory's entries: as many as can be read, even if it is missing or vanishes meanwhile.
std::vector<fs::path> list_directory(const fs::path& directory);

/// A directory's entries; none if it does not exist. Throws std::system_error if that is not known.
std::vector<fs::path> read_directory(const fs::path& directory);

/// Throws std::system_error if that is not known, as on a failing disk, without permission, or
/// behind a link that leads nowhere. Such a file may well exist.
bool is_present(const fs::path& path);

/// Returns how much of `bytes` it could fill before the file ended. Throws std::system_error, in
/// which the file is called `name`.
std::size_t read_at(int fd, std::uint64_t position, std::span<char> bytes, const fs::path& name);

/// Writes all of `bytes`, waiting for room even if `fd` is non-blocking.
std::error_code write_all(int fd, std::string_view bytes);

/// The first `limit` bytes of a file. Throws std::system_error.
std::string read_file(const fs::path& path,
                      std::size_t limit = std::numeric_limits<std::size_t>::max());

/// Nothing if the file is known not to exist. Throws std::system_error.
std::optional<std::string> read_if_present(const fs::path& path);

/// As read_file, for files whose absence and failure mean the same, such as those under /proc.
std::optional<std::string> try_read_file(
    const fs::path& path, std::size_t limit = std::numeric_limits<std::size_t>::max());

/// Whether `ulimit -f` lets a file grow to `bytes`. Going beyond it raises SIGXFSZ.
bool may_grow_file_to(std::uint64_t bytes);

/// `path` for a message: relative if it is under the working directory, and printable.
std::string shown_path(const fs::path& path);

/// Whether it begins as `s3://` does, or with the one slash that a path library leaves of that.
bool is_url(const fs::path& path);
/// Throws InputError for a URL, which would otherwise become a folder such as `s3:`. The message
/// calls the path `what`.
void refuse_url(const fs::path& path, std::string_view what);

/// Makes the names in a directory survive a power cut. Throws std::system_error.
void sync_directory(const fs::path& directory);

enum class Durability {
  kProcessCrash,  ///< Complete or absent however this process ends.
  kPowerLoss,     ///< Also synced to the disk before it takes the name.
};

/// Replaces `path` in one step, so a reader sees the old content or the new, never a part. A link
/// is followed, and a pipe or a device is written to. Throws std::system_error.
void replace_file(const fs::path& path, std::string_view bytes, Durability durability);

/// Changes the file itself, for one that is open or locked elsewhere. Throws std::system_error.
void overwrite_file(const fs::path& path, std::string_view bytes);

using ByteSink = std::function<void(std::string_view)>;

/// Who may read a new file, from the moment at which it is made.
enum class Readers { kByUmask, kOwner };

/// The same for content that `produce` gives in parts.
void replace_file(const fs::path& path, Durability durability,
                  const std::function<void(const ByteSink&)>& produce,
                  Readers readers = Readers::kByUmask);

}  // namespace dtrain
