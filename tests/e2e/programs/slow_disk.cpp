// For LD_PRELOAD: makes every fsync slow, so that a checkpoint stays on its way to the disk for
// many steps.

#include <sys/syscall.h>
#include <unistd.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved
extern "C" int fsync(int file) {
  ::usleep(200'000);
  return static_cast<int>(::syscall(SYS_fsync, file));
}
