#include "dtrain/files.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

std::optional<rlimit> original_descriptor_limit;

std::error_code last_error() { return {errno, std::generic_category()}; }

std::error_code read_up_to(const fs::path& path, std::size_t limit, std::string& content) {
  const UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return last_error();
  std::array<char, 16384> block;
  while (content.size() < limit) {
    const ssize_t count =
        ::read(file.get(), block.data(), std::min(block.size(), limit - content.size()));
    if (count == 0) break;
    if (count > 0) {
      content.append(block.data(), static_cast<std::size_t>(count));
    } else if (errno != EINTR) {
      return last_error();
    }
  }
  return {};
}

/// What `path` leads to, even if that does not exist yet.
fs::path follow_links(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code error;
  for (int links = 0; links < kMostLinks; ++links) {
    const fs::path target = fs::read_symlink(path, error);
    if (error) break;
    path = path.parent_path() / target;
  }
  return path;
}

}  // namespace

void UniqueFd::reset(int fd) {
  if (fd_ >= 0) ::close(fd_);
  fd_ = fd;
}

MemoryFile::MemoryFile(const std::string& name, std::string_view content)
    : file_(::memfd_create(name.c_str(), MFD_CLOEXEC)) {
  if (!file_ || write_all(file_.get(), content)) throw_errno("cannot create a file in memory");
}

std::string MemoryFile::path() const { return strf("/proc/{}/fd/{}", ::getpid(), file_.get()); }

bool MemoryFile::is_named(const fs::path& path, const std::string& name) {
  std::error_code ignored;
  return fs::read_symlink(path, ignored).native().starts_with("/memfd:" + name);
}

MappedFile::MappedFile(const fs::path& path) {
  const UniqueFd file = open_file(path, O_RDONLY);
  std::error_code error;
  size_ = fs::file_size(path, error);
  if (error) throw std::system_error(error, "cannot read " + printable(path.native()));
  if (size_ == 0) return;
  memory_ = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (memory_ == MAP_FAILED) throw_errno("cannot map " + printable(path.native()));
}

MappedFile::~MappedFile() {
  if (size_ > 0) ::munmap(memory_, size_);
}

void throw_errno(const std::string& what) { throw std::system_error(last_error(), what); }

UniqueFd open_file(const fs::path& path, int flags) {
  UniqueFd file(::open(path.c_str(), flags | O_CLOEXEC, 0666));
  if (!file) throw_errno("cannot open " + printable(path.native()));
  return file;
}

UniqueFd duplicate(int fd) {
  UniqueFd copy(::fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (!copy) throw_errno("cannot duplicate a descriptor");
  return copy;
}

void raise_descriptor_limit() {
  rlimit limit{};
  if (original_descriptor_limit || ::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  original_descriptor_limit = limit;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

void restore_descriptor_limit() {
  if (original_descriptor_limit) ::setrlimit(RLIMIT_NOFILE, &*original_descriptor_limit);
}

std::vector<fs::path> list_directory(const fs::path& directory) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

std::vector<fs::path> read_directory(const fs::path& directory) {
  std::vector<fs::path> entries;
  if (!is_present(directory)) return entries;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error); entry != fs::directory_iterator() && !error;
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  if (error) throw std::system_error(error, "cannot read " + printable(directory.native()));
  return entries;
}

bool is_present(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) == 0) return true;
  if (errno != ENOENT) throw_errno("cannot reach " + printable(path.native()));
  std::error_code is_no_link;
  if (const fs::path target = fs::read_symlink(path, is_no_link); !is_no_link) {
    throw std::system_error(ENOENT, std::generic_category(),
                            strf("cannot reach {}, a link to {}", printable(path.native()),
                                 printable(target.native())));
  }
  if (path.has_relative_path() && path.has_parent_path()) is_present(path.parent_path());
  return false;
}

std::size_t read_at(int fd, std::uint64_t position, std::span<char> bytes, const fs::path& name) {
  std::size_t have = 0;
  while (have < bytes.size()) {
    const ssize_t count =
        ::pread(fd, bytes.data() + have, bytes.size() - have, static_cast<off_t>(position + have));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) throw_errno("cannot read " + printable(name.native()));
    if (count > 0) have += static_cast<std::size_t>(count);
  }
  return have;
}

std::error_code write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(fd, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(count));
    } else if (errno == EAGAIN) {
      pollfd room{.fd = fd, .events = POLLOUT};
      ::poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return last_error();
    }
  }
  return {};
}

std::string read_file(const fs::path& path, std::size_t limit) {
  std::string content;
  if (const auto error = read_up_to(path, limit, content)) {
    throw std::system_error(error, "cannot read " + printable(path.native()));
  }
  return content;
}

std::optional<std::string> read_if_present(const fs::path& path) {
  return is_present(path) ? std::optional(read_file(path)) : std::nullopt;
}

std::optional<std::string> try_read_file(const fs::path& path, std::size_t limit) {
  std::string content;
  if (read_up_to(path, limit, content)) return std::nullopt;
  return content;
}

bool may_grow_file_to(std::uint64_t bytes) {
  rlimit limit{};
  return ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes <= limit.rlim_cur;
}

std::string shown_path(const fs::path& path) {
  std::error_code error;
  const fs::path relative = fs::proximate(path, error);
  return printable(
      (error || relative.empty() || *relative.begin() == ".." ? path : relative).native());
}

bool is_url(const fs::path& path) {
  const std::string scheme = path.native().substr(0, path.native().find('/'));
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || contains("+-.:", {reinterpret_cast<const char*>(&c), 1});
  };
  return scheme.size() > 2 && scheme.ends_with(':') && scheme != path.native() &&
         std::ranges::all_of(scheme, is_plain);
}

void refuse_url(const fs::path& path, std::string_view what) {
  if (!is_url(path)) return;
  throw InputError(
      strf("{} is {}, a URL, and dtrain reads and writes only local paths; name a local folder or "
           "a mounted bucket, and copy to or from the URL yourself",
           what, in_quotes(path.native())));
}

void overwrite_file(const fs::path& path, std::string_view bytes) {
  const UniqueFd file = open_file(path, O_WRONLY | O_CREAT);
  // In this order, a crash cannot leave the new content with the old one's end.
  if (fs::file_size(path) > bytes.size()) fs::resize_file(path, bytes.size());
  if (const auto error = write_all(file.get(), bytes))
    throw std::system_error(error, "cannot write " + printable(path.native()));
}

void sync_directory(const fs::path& directory) {
  // EINVAL is a file system that has no need of it.
  if (::fsync(open_file(directory, O_RDONLY | O_DIRECTORY).get()) != 0 && errno != EINVAL)
    throw_errno("cannot sync " + printable(directory.native()));
}

void replace_file(const fs::path& path, std::string_view bytes, Durability durability) {
  replace_file(path, durability, [&](const ByteSink& write) { write(bytes); });
}

void replace_file(const fs::path& path, Durability durability,
                  const std::function<void(const ByteSink&)>& produce, Readers readers) {
  const mode_t mode = readers == Readers::kOwner ? 0600 : 0666;
  const auto check = [&](bool succeeded) {
    if (!succeeded) throw_errno("cannot write " + printable(path.native()));
  };
  const auto fill = [&](const UniqueFd& file) {
    check(bool(file));
    produce([&](std::string_view bytes) { check(!write_all(file.get(), bytes)); });
  };
  if (std::error_code ignored; fs::is_other(path, ignored))
    return fill(UniqueFd(::open(path.c_str(), O_WRONLY | O_CLOEXEC)));

  const fs::path target = follow_links(path);
  const fs::path partial = target.native() + ".partial";
  try {
    UniqueFd file(::open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode));
    fill(file);
    if (durability == Durability::kPowerLoss) check(::fsync(file.get()) == 0);
    check(::close(file.release()) == 0);  // a network file system may report a full disk only now
    check(::rename(partial.c_str(), target.c_str()) == 0);
  } catch (...) {
    ::unlink(partial.c_str());
    throw;
  }
}

}  // namespace dtrain
