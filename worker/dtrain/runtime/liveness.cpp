#include "dtrain/runtime/liveness.h"

#include <chrono>

#include "rendezvous/fork_server.h"
#include "rendezvous/progress.h"

namespace dtrain {
namespace {

ProgressSlot& own_slot() {
  static ProgressSlot unwatched;
  if (forking::is_template()) return unwatched;  // which slot is ours is not known yet
  static ProgressSlot* const kShared = map_own_progress_slot();
  return kShared != nullptr ? *kShared : unwatched;
}

}  // namespace

void report_phase(Phase phase) {
  report_alive();
  ProgressSlot& slot = own_slot();
  slot.phase = phase;
  ++slot.phases_entered;
}

void report_step(std::int64_t step) { own_slot().step = step; }

void report_alive() {
  own_slot().last_sign_of_life =
      std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace dtrain
