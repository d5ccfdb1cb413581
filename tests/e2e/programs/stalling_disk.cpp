// For LD_PRELOAD: a write to a file whose path contains $STALLED_FILE waits for as long as
// the file `stall` exists. It makes the file `stalled` first.

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved
extern "C" ssize_t write(int file, const void* bytes, size_t count) {
  std::array<char, 32> link{};
  std::array<char, 4096> path{};
  std::snprintf(link.data(), link.size(), "/proc/self/fd/%d", file);
  const char* const wanted = std::getenv("STALLED_FILE");
  if (wanted != nullptr && ::readlink(link.data(), path.data(), path.size() - 1) > 0 &&
      std::strstr(path.data(), wanted) != nullptr) {
    if (::access("stall", F_OK) == 0) ::close(::creat("stalled", 0600));
    while (::access("stall", F_OK) == 0) ::usleep(10'000);
  }
  return ::syscall(SYS_write, file, bytes, count);
}
