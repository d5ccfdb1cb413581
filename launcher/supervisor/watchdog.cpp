#include "launcher/supervisor/watchdog.h"

#include <algorithm>

#include "launcher/supervisor/collectives.h"

namespace dtrain::launch {
namespace {

constexpr int kTimesTheLongestPause = 5;
// A first evaluation or save on one rank may take long, and nothing has been learned of it yet.
constexpr int kTimesAsLongIfBusy = 10;

}  // namespace

Duration Watchdog::patience() const {
  return std::max(policy_.timeout.value_or(Duration{}), kTimesTheLongestPause * longest_pause_);
}

std::optional<Duration> Watchdog::limit() const {
  return policy_.timeout && policy_.ends_attempt ? std::optional(patience()) : std::nullopt;
}

// Often only one rank prints, so the job is idle only while all are.
Watchdog::Finding Watchdog::look(const History& history, const std::vector<int>& running) {
  if (!policy_.timeout || running.empty()) return Finding::kMoving;
  Duration idle = Duration::max();
  bool is_training = false;
  bool is_busy = false;
  bool is_attended = false;
  for (const int rank : running) {
    const RankProgress seen = at(history, rank).progress.value_or(RankProgress{});
    idle = std::min(idle, from_seconds(seen.idle_seconds));
    is_training = is_training || seen.is_training;
    is_attended = is_attended || seen.is_attended;
    // Under NCCL a rank keeps a core busy while it waits.
    is_busy = is_busy || (seen.is_busy && !awaited_call(seen.collectives));
  }
  excused_ = is_attended ? idle : std::min(excused_, idle);
  idle -= excused_;
  if (policy_.learns && idle < idle_) longest_pause_ = std::max(longest_pause_, idle_);
  idle_ = idle;

  const Duration allowed = policy_.learns && is_busy ? kTimesAsLongIfBusy * patience() : patience();
  if (policy_.ends_attempt && idle >= allowed) return Finding::kHung;
  // Telling of a stall does no harm, so a rank in an endless loop is named long before that.
  const Duration untold = is_busy ? patience() : patience() / 2;
  return policy_.learns && is_training && idle >= untold ? Finding::kStalled : Finding::kMoving;
}

std::optional<Duration> Watchdog::until_next_look() const {
  if (!policy_.timeout) return policy_.interval;
  const Duration due = patience() - idle_;
  if (!policy_.interval) return due;
  const Duration usual = std::min(*policy_.interval, *policy_.timeout / 4);
  const Duration wait = policy_.learns ? std::clamp(idle_ / 8, usual, 10 * usual) : usual;
  return due > Duration{} ? std::min(wait, due) : wait;
}

Depth Watchdog::depth_of_next_look() const {
  return policy_.learns && idle_ >= patience() / 4 ? Depth::kCollectives : Depth::kProgress;
}

}  // namespace dtrain::launch
