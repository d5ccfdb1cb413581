#include "runtime/snapshot/room.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "dtrain/text.h"
#include "runtime/rank/cgroups.h"

namespace dtrain::runtime {
namespace {

constexpr std::int64_t kMebibyte = 1 << 20;

std::int64_t own_memory(const char* label) {
  return number_after(try_read_file("/proc/self/status").value_or(""), label) << 10;
}

}  // namespace

Room::Room(int ranks) : ranks_(ranks), first_peak_(own_memory("VmHWM:")) {}

void Room::require(std::uint64_t bytes) const {
  if (bytes == 0) return;
  const Memory memory = read_memory();
  if (memory.total == 0) return;
  // A peak since the training began is what each step needs. An earlier one came from loading.
  const std::int64_t peak = own_memory("VmHWM:");
  const std::int64_t for_steps = peak > first_peak_ ? ranks_ * (peak - own_memory("VmRSS:")) : 0;
  const std::int64_t reserve = std::clamp(memory.total / 8, 64 * kMebibyte, 8192 * kMebibyte);
  const std::int64_t spare = std::max<std::int64_t>(memory.available - reserve - for_steps, 0);
  if (std::cmp_greater(bytes, spare)) {
    throw NoRoom(strf("it needs {} MiB, and {} of the job's {} MiB can be spared",
                      (bytes + kMebibyte - 1) / kMebibyte, spare / kMebibyte,
                      memory.total / kMebibyte));
  }
}

void Room::grow(int file, std::uint64_t bytes) const {
  // Other ranks take theirs at the same time, so it looks again after each part.
  constexpr off_t kPart = 32 * kMebibyte;
  const off_t before = ::lseek(file, 0, SEEK_END);
  const auto end = static_cast<off_t>(bytes);
  if (!may_grow_file_to(bytes)) throw NoRoom("it is larger than `ulimit -f` lets a file be");
  try {
    for (off_t at = before; at < end; at += kPart) {
      require(static_cast<std::uint64_t>(end - at));
      while (::fallocate(file, 0, at, std::min(kPart, end - at)) != 0) {
        if (errno != EINTR) throw NoRoom(std::generic_category().message(errno));
      }
    }
  } catch (const NoRoom&) {
    std::ignore = ::ftruncate(file, before);
    throw;
  }
}

}  // namespace dtrain::runtime
