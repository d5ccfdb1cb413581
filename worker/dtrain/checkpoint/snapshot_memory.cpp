#include "dtrain/checkpoint/snapshot_memory.h"

#include <unistd.h>

#include <atomic>
#include <limits>

#include "runtime/progress.h"

namespace dtrain::detail {
namespace {

// The file is sparse: only what is written takes memory.
constexpr off_t kSnapshotSlotBytes = off_t{1} << 44;
constexpr off_t kSnapshotHeaderRoom = 4096;

std::atomic<bool> snapshot_memory_is_taken = false;

template <class Byte, class Transfer>
bool transfer_at(Transfer transfer, int file, Byte* bytes, std::size_t count, off_t offset) {
  while (count > 0) {
    const ssize_t done = transfer(file, bytes, count, offset);
    if (done <= 0) return false;
    bytes += done;
    offset += done;
    count -= static_cast<std::size_t>(done);
  }
  return true;
}

}  // namespace

std::unique_ptr<SnapshotMemory> SnapshotMemory::open(const std::string& owner) {
  auto slot = open_own_slot(kSnapshotVariable, kSnapshotFileName);
  if (!slot || !may_grow_file_to(std::numeric_limits<off_t>::max()) ||
      snapshot_memory_is_taken.exchange(true))
    return nullptr;
  return std::make_unique<SnapshotMemory>(std::move(slot->file), slot->index, owner);
}

SnapshotMemory::SnapshotMemory(UniqueFd file, std::int64_t index, const std::string& owner)
    : file_(std::move(file)), index_(index), owner_(std::hash<std::string>{}(owner)) {}

SnapshotMemory::~SnapshotMemory() { snapshot_memory_is_taken = false; }

off_t SnapshotMemory::start_of(int slot) const {
  return ((2 * index_) + slot) * kSnapshotSlotBytes;
}

SnapshotMemory::Header SnapshotMemory::header_of(int slot) const {
  Header header;
  const bool is_there =
      ::pread(file_.get(), &header, sizeof header, start_of(slot)) == sizeof header;
  return is_there && header.owner == owner_ ? header : Header{};
}

void SnapshotMemory::write(std::int64_t step, const std::vector<std::string_view>& pieces) {
  const off_t start = start_of(1 - later_slot());
  const auto put = [&](const void* bytes, std::size_t count, off_t offset) {
    return transfer_at(::pwrite, file_.get(), static_cast<const char*>(bytes), count,
                       start + offset);
  };
  Header header;
  if (!put(&header, sizeof header, 0)) return;
  for (const std::string_view piece : pieces) {
    if (!put(piece.data(), piece.size(), kSnapshotHeaderRoom + static_cast<off_t>(header.bytes)))
      return;
    header.bytes += piece.size();
  }
  header.owner = owner_;
  header.step = step;
  put(&header, sizeof header, 0);
}

SnapshotMemory::Snapshot SnapshotMemory::read_latest() const {
  const int slot = later_slot();
  const Header header = header_of(slot);
  Snapshot snapshot{header.step, std::string(header.bytes, '\0')};
  const bool is_whole = transfer_at(::pread, file_.get(), snapshot.content.data(), header.bytes,
                                    start_of(slot) + kSnapshotHeaderRoom);
  return is_whole ? snapshot : Snapshot{};
}

}  // namespace dtrain::detail
