#include "dtrain/runtime/liveness.h"

#include <atomic>
#include <cstdlib>

#include "runtime/rank/progress.h"

namespace dtrain {
namespace {

template <class Duration>
std::int64_t nanoseconds_in(Duration duration) {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(duration).count();
}

std::atomic<ProgressSlot*> mapped_slot = nullptr;
std::atomic<std::int64_t> phase_began = 0;

}  // namespace

ProgressSlot& own_slot() {
  static ProgressSlot unwatched;
  // A template has no slot, so the ranks that are forked from it must look again.
  if (mapped_slot == nullptr && std::getenv(kProgressVariable) != nullptr) {
    ProgressSlot* const found = map_own_progress_slot();
    mapped_slot = found != nullptr ? found : &unwatched;
  }
  return mapped_slot != nullptr ? *mapped_slot : unwatched;
}

void report_phase(Phase phase) {
  report_alive();
  ProgressSlot& slot = own_slot();
  const Phase left = slot.phase.exchange(phase);
  const std::int64_t spent = slot.last_sign_of_life - phase_began.exchange(slot.last_sign_of_life);
  if (left == Phase::kLoadingBatch || left == Phase::kForward || left == Phase::kEvaluating)
    slot.time_on_its_own += spent;
  ++slot.phases_entered;
}

void report_step(std::int64_t step) { own_slot().step = step; }

void report_alive() {
  own_slot().last_sign_of_life =
      nanoseconds_in(std::chrono::steady_clock::now().time_since_epoch());
}

void detail::report_restored_steps(std::chrono::duration<double> time) {
  own_slot().step_time_restored += nanoseconds_in(time);
}

void detail::report_saving(std::chrono::steady_clock::duration time) {
  own_slot().saving_time += nanoseconds_in(time);
}

void detail::report_step_done(std::chrono::steady_clock::time_point began,
                              std::chrono::steady_clock::time_point ended) {
  ProgressSlot& slot = own_slot();
  if (slot.first_step_began == 0) slot.first_step_began = nanoseconds_in(began.time_since_epoch());
  slot.step_time += nanoseconds_in(ended - began);
  slot.last_step_ended = nanoseconds_in(ended.time_since_epoch());
}

}  // namespace dtrain
