// For LD_PRELOAD: stands in for a mounted bucket, which renames only files and has no links.

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

namespace {

int refuse() {
  errno = ENOSYS;
  return -1;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved
extern "C" {

int renameat2(int from_folder, const char* from, int to_folder, const char* to,
              unsigned flags) noexcept {
  struct stat status{};
  if (flags != 0 ||
      (::fstatat(from_folder, from, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISDIR(status.st_mode)))
    return refuse();
  return static_cast<int>(::syscall(SYS_renameat2, from_folder, from, to_folder, to, 0));
}
int rename(const char* from, const char* to) noexcept {
  return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0);
}
int link(const char* /*from*/, const char* /*to*/) noexcept { return refuse(); }
int symlink(const char* /*from*/, const char* /*to*/) noexcept { return refuse(); }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
