#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "dtrain/files.h"
#include "dtrain/phase.h"

// How ranks tell their agent where they are: each writes to its slot in shared memory, which costs
// no system call, and the agent looks only when it has a reason to.
namespace dtrain {

/// "<slot>:<path of the shared memory>".
inline constexpr const char* kProgressVariable = "DTRAIN_PROGRESS";

/// A file that any program may touch to show that it is getting on.
inline constexpr const char* kHeartbeatFileVariable = "DTRAIN_HEARTBEAT_FILE";

struct alignas(64) ProgressSlot {
  std::atomic<std::int64_t> phases_entered;  ///< Equal on ranks that are at the same point.
  std::atomic<std::int64_t> step;
  std::atomic<Phase> phase;
  std::atomic<std::int64_t> last_sign_of_life;  ///< Nanoseconds on the steady clock.
};

/// "in the backward pass".
const char* describe(Phase phase);

/// The slot that kProgressVariable names, mapped for good. Null if there is none.
ProgressSlot* map_own_progress_slot();

/// The agent's side: a slot for each rank of a node.
class ProgressBoard {
 public:
  explicit ProgressBoard(int slots);
  ~ProgressBoard();
  ProgressBoard(const ProgressBoard&) = delete;
  ProgressBoard& operator=(const ProgressBoard&) = delete;

  /// Clears the slot, and returns the value of kProgressVariable for it.
  std::string assign(int slot);

  const ProgressSlot& operator[](int slot) const { return slots_[slot]; }

 private:
  std::size_t bytes_;
  MemoryFile file_;
  ProgressSlot* slots_;
};

}  // namespace dtrain
