#include "runtime/snapshot/slot.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>

namespace dtrain::runtime {

std::uint64_t Slot::capacity() const {
  return memory_.empty() ? fs::file_size(path_) : memory_.size();
}

void Slot::unmap() {
  if (!memory_.empty()) ::munmap(memory_.data(), memory_.size());
  memory_ = {};
}

void Slot::make_room_for(std::uint64_t bytes, const Room& room,
                         const std::function<void()>& before_moving) {
  if (bytes <= memory_.size()) return;
  const UniqueFd file = open_file(path_, O_RDWR);
  // A log in the state grows a little at a time, and a GPU would have all pinned again each time.
  if (bytes > capacity())
    room.grow(file.get(), bytes + std::max<std::uint64_t>(bytes / 128, 128 << 10));
  if (!memory_.empty()) before_moving();
  unmap();
  const std::uint64_t size = capacity();
  void* const mapped =
      ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.get(), 0);
  if (mapped == MAP_FAILED) throw NoRoom(std::generic_category().message(errno));
  ::madvise(mapped, size, MADV_DONTDUMP);
  ::madvise(mapped, size, MADV_DONTFORK);  // a data loader forks, and has no use for it
  memory_ = {static_cast<char*>(mapped), size};
}

}  // namespace dtrain::runtime
