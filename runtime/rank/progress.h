#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "dtrain/files.h"
#include "dtrain/phase.h"

// How ranks tell their agent where they are: each writes to its slot in shared memory, which costs
// no system call, and the agent looks only when it has a reason to.
namespace dtrain {

/// "<slot>:<path of the shared memory>".
inline constexpr const char* kProgressVariable = "DTRAIN_PROGRESS";
inline constexpr const char* kProgressFileName = "dtrain-progress";

/// A file that any program may touch to show that it is getting on.
inline constexpr const char* kHeartbeatFileVariable = "DTRAIN_HEARTBEAT_FILE";

/// What the agent means by the signal that it sends next.
enum class StopOrder {
  kNone,
  kSaveFirst,
  kAtOnce,  ///< A peer has failed, so no collective would end.
};

/// Times are nanoseconds, and moments are on the steady clock.
struct alignas(64) ProgressSlot {
  std::atomic<std::int64_t> phases_entered;  ///< Equal on ranks that are at the same point.
  std::atomic<std::int64_t> step;
  std::atomic<Phase> phase;
  std::atomic<std::int64_t> last_sign_of_life;
  std::atomic<std::int64_t> time_on_its_own;  ///< In phases that do not wait for other ranks.

  std::atomic<std::int64_t> step_time_restored;  ///< Of the steps that a checkpoint stood for.
  std::atomic<std::int64_t> step_time;           ///< Of the steps since.
  std::atomic<std::int64_t> first_step_began;
  std::atomic<std::int64_t> last_step_ended;

  std::atomic<StopOrder> stop_order;  ///< The agent writes this.

  std::atomic<std::int64_t> saving_time;  ///< In which it stood still for snapshots and saves.

  // These are the probe's, which knows the layout from launcher/python/_dtrain/slot.py.
  std::atomic<std::int64_t> last_collective;
  std::atomic<std::int64_t> first_step;        ///< By the optimizer's own count; 0 if it has none.
  std::atomic<std::int64_t> steps_to_profile;  ///< The agent sets this, and the probe clears it.

  /// Not 0 once a Python Checkpointer numbers and times the steps, which the probe then leaves be.
  std::atomic<std::int64_t> has_checkpointer;
  std::atomic<std::int64_t> check_ins_under_way;
};

static_assert(sizeof(ProgressSlot) == 128 && offsetof(ProgressSlot, last_collective) == 88);

/// A rank's part of a file in memory that its agent holds.
struct SharedSlot {
  UniqueFd file;
  std::int64_t index = 0;
};

/// Opens what `variable` names, if that is a MemoryFile called `file_name`.
std::optional<SharedSlot> open_own_slot(const char* variable, const std::string& file_name);

/// "in the backward pass".
const char* describe(Phase phase);

/// The slot that kProgressVariable names, mapped for good. Null if there is none.
ProgressSlot* map_own_progress_slot();

/// The memory that this rank shares with its agent, or a stand-in where there is none.
ProgressSlot& own_slot();

/// While one of these lives, the agent knows that this rank waits for the others.
struct CheckingIn {
  CheckingIn() { ++own_slot().check_ins_under_way; }
  ~CheckingIn() { --own_slot().check_ins_under_way; }
  CheckingIn(const CheckingIn&) = delete;
  CheckingIn& operator=(const CheckingIn&) = delete;
};

/// The agent's side: a slot for each rank of a node.
class ProgressBoard {
 public:
  explicit ProgressBoard(int slots);
  ~ProgressBoard();
  ProgressBoard(const ProgressBoard&) = delete;
  ProgressBoard& operator=(const ProgressBoard&) = delete;

  void clear(int slot);

  /// The value of kProgressVariable for the slot.
  std::string variable_for(int slot) const;

  ProgressSlot& operator[](int slot) { return slots_[slot]; }

 private:
  std::size_t bytes_;
  MemoryFile file_;
  ProgressSlot* slots_;
};

}  // namespace dtrain
