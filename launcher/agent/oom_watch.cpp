#include "launcher/agent/oom_watch.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "dtrain/text.h"
#include "launcher/plan/machine.h"

namespace dtrain::launch {
namespace {

std::int64_t kills_in_cgroup() {
  return number_after(read_cgroup_file("memory", "memory.oom_control", "memory.events"),
                      "oom_kill ");
}

}  // namespace

OomWatch::OomWatch()
    : explained_(kills_in_cgroup()),
      kernel_log_(::open("/dev/kmsg", O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  if (kernel_log_) ::lseek(kernel_log_.get(), 0, SEEK_END);
}

bool OomWatch::explains(int pid) {
  std::array<char, 8192> buffer;
  while (kernel_log_) {
    const ssize_t count = ::read(kernel_log_.get(), buffer.data(), buffer.size());
    if (count < 0 && errno == EPIPE) continue;  // older records were overwritten
    if (count <= 0) break;
    const std::string_view record(buffer.data(), static_cast<std::size_t>(count));
    if (contains(record, "Killed process ")) kills_in_log_ += record;
  }
  const bool is_counted = kills_in_cgroup() > explained_;
  if (is_counted) ++explained_;
  return is_counted || contains(kills_in_log_, strf("Killed process {} ", pid));
}

}  // namespace dtrain::launch
