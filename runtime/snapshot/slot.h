#pragma once

#include <functional>
#include <span>

#include "dtrain/files.h"
#include "runtime/snapshot/room.h"

namespace dtrain::runtime {

/// A rank's view of one of its store's slots. It stays mapped between snapshots, since faulting its
/// pages in costs more than filling them.
class Slot {
 public:
  explicit Slot(fs::path file) : path_(std::move(file)) {}
  ~Slot() { unmap(); }
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;

  /// The memory that it has, perhaps from an earlier attempt.
  std::uint64_t capacity() const;
  std::span<char> memory() const { return memory_; }

  /// Throws NoRoom. `before_moving` is called if what `memory` gave is about to go.
  void make_room_for(std::uint64_t bytes, const Room& room,
                     const std::function<void()>& before_moving);

 private:
  void unmap();

  fs::path path_;
  std::span<char> memory_;
};

}  // namespace dtrain::runtime
