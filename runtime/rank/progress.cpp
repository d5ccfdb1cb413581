#include "runtime/rank/progress.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>

#include "dtrain/text.h"

namespace dtrain {
namespace {

ProgressSlot* map_slots(int fd, std::size_t bytes) {
  void* const memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  return memory == MAP_FAILED ? nullptr : static_cast<ProgressSlot*>(memory);
}

}  // namespace

const char* describe(Phase phase) {
  switch (phase) {
    case Phase::kStarting:
      return "starting up";
    case Phase::kJoining:
      return "joining the other ranks";
    case Phase::kLoadingBatch:
      return "loading a batch";
    case Phase::kForward:
      return "in the forward pass";
    case Phase::kBackward:
      return "in or after the backward pass";
    case Phase::kUpdating:
      return "updating the weights";
    case Phase::kEvaluating:
      return "evaluating";
    case Phase::kSaving:
      return "saving";
    case Phase::kWaiting:
      return "waiting for the other ranks";
  }
  return "in an unknown phase";
}

std::optional<SharedSlot> open_own_slot(const char* variable, const std::string& file_name) {
  const char* const value = std::getenv(variable);
  const auto parts = split(value == nullptr ? "" : value, ':');
  const std::int64_t index = parts.size() == 2 ? to_integer(parts[0]).value_or(-1) : -1;
  // In a container with a /proc of its own, the path could be another process's file.
  if (index < 0 || !MemoryFile::is_named(parts[1], file_name)) return std::nullopt;
  UniqueFd file(::open(parts[1].c_str(), O_RDWR | O_CLOEXEC));
  if (!file) return std::nullopt;
  return SharedSlot{std::move(file), index};
}

ProgressSlot* map_own_progress_slot() {
  const auto slot = open_own_slot(kProgressVariable, kProgressFileName);
  if (!slot) return nullptr;
  const std::size_t bytes = static_cast<std::size_t>(slot->index + 1) * sizeof(ProgressSlot);
  if (std::cmp_less(::lseek(slot->file.get(), 0, SEEK_END), bytes)) return nullptr;
  ProgressSlot* const slots = map_slots(slot->file.get(), bytes);
  return slots == nullptr ? nullptr : slots + slot->index;
}

ProgressBoard::ProgressBoard(int slots)
    : bytes_(static_cast<std::size_t>(slots) * sizeof(ProgressSlot)),
      file_(kProgressFileName, std::string(bytes_, '\0')),
      slots_(map_slots(file_.fd(), bytes_)) {
  if (slots_ == nullptr) throw_errno("cannot map shared memory");
}

ProgressBoard::~ProgressBoard() { ::munmap(slots_, bytes_); }

void ProgressBoard::clear(int slot) { std::construct_at(slots_ + slot); }

std::string ProgressBoard::variable_for(int slot) const {
  return strf("{}:{}", slot, file_.path());
}

}  // namespace dtrain
