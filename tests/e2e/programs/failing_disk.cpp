// For LD_PRELOAD: makes one file operation of a job fail. All of the job's processes count the
// $FAULT_OPERATIONS that they make below the folder $FAULT_FOLDER together, in the file
// $FAULT_COUNTER. Number $FAULT_AT gets the fault that $FAULT names: EIO, which any operation may
// meet, or ENOSPC or KILL, for which only operations that change something count. The operation is
// appended to the counter's file.

#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

enum class Effect { kReads, kChanges };

std::string link_target(const std::string& link) {
  std::array<char, 4096> path{};
  return ::syscall(SYS_readlinkat, AT_FDCWD, link.c_str(), path.data(), path.size() - 1) < 0
             ? ""
             : path.data();
}

std::string path_of(int file) { return link_target("/proc/self/fd/" + std::to_string(file)); }

std::string path_of(const char* path, int folder = AT_FDCWD) {
  if (path[0] == '/') return path;
  return (folder == AT_FDCWD ? link_target("/proc/self/cwd") : path_of(folder)) + "/" + path;
}

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool fails(const char* operation, const std::string& path, Effect effect) {
  const std::string fault = variable("FAULT");
  const bool is_a_log = path.find("/logs") != std::string::npos;
  const bool is_chosen =
      (" " + variable("FAULT_OPERATIONS") + " ").find(std::string(" ") + operation + " ") !=
      std::string::npos;
  if (!is_chosen || !path.starts_with(variable("FAULT_FOLDER")) || is_a_log ||
      (fault != "EIO" && effect == Effect::kReads))
    return false;
  const auto file = static_cast<int>(::syscall(
      SYS_openat, AT_FDCWD, variable("FAULT_COUNTER").c_str(), O_RDWR | O_APPEND | O_CLOEXEC));
  void* const counter =
      ::mmap(nullptr, sizeof(std::int64_t), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  const bool is_hit =
      ++*static_cast<std::atomic<std::int64_t>*>(counter) == std::stoll(variable("FAULT_AT"));
  const std::string line = std::string(operation) + " " + path;
  if (is_hit) ::syscall(SYS_write, file, line.data(), line.size());
  ::munmap(counter, sizeof(std::int64_t));
  ::syscall(SYS_close, file);
  if (!is_hit) return false;
  if (fault == "KILL") ::kill(::getpid(), SIGKILL);
  errno = fault == "EIO" ? EIO : ENOSPC;
  return true;
}

template <class Result = int, class... Arguments>
Result call(const char* name, const std::string& path, Effect effect, Arguments... arguments) {
  if (fails(name, path, effect)) return -1;
  return reinterpret_cast<Result (*)(Arguments...)>(::dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved
extern "C" {

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  if (fails("open", path_of(path), (flags & O_CREAT) != 0 ? Effect::kChanges : Effect::kReads))
    return -1;
  return static_cast<int>(::syscall(SYS_openat, AT_FDCWD, path, flags, mode));
}

DIR* fdopendir(int file) {
  if (fails("fdopendir", path_of(file), Effect::kReads)) return nullptr;
  return reinterpret_cast<DIR* (*)(int)>(::dlsym(RTLD_NEXT, "fdopendir"))(file);
}

ssize_t read(int file, void* bytes, size_t count) {
  return call<ssize_t>("read", path_of(file), Effect::kReads, file, bytes, count);
}
ssize_t pread(int file, void* bytes, size_t count, off_t offset) {
  return call<ssize_t>("pread", path_of(file), Effect::kReads, file, bytes, count, offset);
}
ssize_t write(int file, const void* bytes, size_t count) {
  return call<ssize_t>("write", path_of(file), Effect::kChanges, file, bytes, count);
}
int fsync(int file) { return call("fsync", path_of(file), Effect::kChanges, file); }
// The headers of glibc before 2.33 define stat themselves, so ours has that name only in the
// library.
int failing_stat(const char* path, struct stat* found) noexcept __asm__("stat");
int failing_stat(const char* path, struct stat* found) noexcept {
  return call("stat", path_of(path), Effect::kReads, path, found);
}
// Programs that were built against glibc before 2.33 call this in place of stat.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
int __xstat(int /*version*/, const char* path, struct stat* found) noexcept {
  return failing_stat(path, found);
}
int mkdir(const char* path, mode_t mode) noexcept {
  return call("mkdir", path_of(path), Effect::kChanges, path, mode);
}
int symlink(const char* target, const char* path) noexcept {
  return call("symlink", path_of(path), Effect::kChanges, target, path);
}
int rename(const char* from, const char* to) noexcept {
  return call("rename", path_of(to), Effect::kChanges, from, to);
}
int truncate(const char* path, off_t size) noexcept {
  return call("truncate", path_of(path), Effect::kChanges, path, size);
}
int remove(const char* path) noexcept {
  return call("remove", path_of(path), Effect::kChanges, path);
}
int unlinkat(int folder, const char* path, int flags) noexcept {
  return call("unlinkat", path_of(path, folder), Effect::kChanges, folder, path, flags);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
