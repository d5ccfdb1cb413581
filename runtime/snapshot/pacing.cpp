#include "runtime/snapshot/pacing.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace dtrain::runtime {
namespace {

constexpr std::chrono::milliseconds kBetweenCheckIns(50);
constexpr std::int64_t kMostStepsBetweenCheckIns = 100;
// Check-ins may take at most 1/200 of the time, but are never rarer than this.
constexpr int kCheckInBudget = 200;
constexpr std::chrono::seconds kMostBetweenCheckIns(2);
// Time without snapshots pays for a slow one later on, up to this much.
constexpr std::chrono::seconds kMostSavedUp(5);
constexpr int kMostOverLast = 4;

enum VoteField { kStop, kAskedToSave, kSaveIsOld, kSnapshotIsDue, kCannotSnapshot, kStepsToNext };

}  // namespace

void Pacing::note_step(Duration time) {
  ++steps_since_check_in_;
  time_since_check_in_ += time;
}

bool Pacing::is_save_due(std::int64_t step) const {
  return options_.every_steps > 0 && step % options_.every_steps == 0;
}

// It is at most twice as many as last time, in case the first steps were unusually quick.
std::int64_t Pacing::steps_until_next_check_in() const {
  const std::int64_t steps = std::max<std::int64_t>(steps_since_check_in_, 1);
  const Duration between =
      std::clamp<Duration>(kCheckInBudget * check_in_cost_, kBetweenCheckIns, kMostBetweenCheckIns);
  const std::int64_t fitting = between * steps / std::max(time_since_check_in_, Duration(1));
  return std::clamp<std::int64_t>(fitting, 1, std::min(2 * steps, kMostStepsBetweenCheckIns));
}

Pacing::Vote Pacing::vote(const Situation& situation, Time now) {
  has_asked_to_save_ =
      situation.is_asked_to_save && now >= std::exchange(ignores_requests_until_, {});
  Vote own{};
  own[kStop] = situation.is_asked_to_stop ? 1 : 0;
  own[kAskedToSave] = has_asked_to_save_ ? 1 : 0;
  own[kCannotSnapshot] = situation.can_snapshot ? 0 : 1;
  if (!options_.is_leader) return own;
  const std::chrono::duration<double> between_saves(options_.every_seconds);
  own[kSaveIsOld] = options_.every_seconds > 0 && now - saved_at_ >= between_saves ? 1 : 0;
  own[kSnapshotIsDue] = now >= next_snapshot_ ? 1 : 0;
  own[kStepsToNext] = static_cast<double>(steps_until_next_check_in());
  return own;
}

Pacing::Decision Pacing::decide(std::int64_t step, const Vote& sum, Time now) {
  // One signal to the launcher reaches the ranks a moment apart, and must not save twice.
  if (sum[kAskedToSave] > 0 && !has_asked_to_save_)
    ignores_requests_until_ = now + std::chrono::seconds(1);
  steps_since_check_in_ = 0;
  time_since_check_in_ = {};
  next_check_in_ = step + std::llround(sum[kStepsToNext]);
  return {.stop = sum[kStop] > 0,
          .save = sum[kStop] + sum[kAskedToSave] + sum[kSaveIsOld] > 0,
          .snapshot = sum[kSnapshotIsDue] > 0 && sum[kCannotSnapshot] == 0};
}

void Pacing::note_snapshot(Time began, Time ended, bool is_for_disk) {
  next_snapshot_ = std::clamp(next_snapshot_, began - kMostSavedUp, began);
  // One slow snapshot, such as the first, says little about the next.
  note_delay(std::min(ended - began, kMostOverLast * std::exchange(last_cost_, ended - began)));
  if (is_for_disk) saved_at_ = ended;
}

void Pacing::note_delay(Duration time) {
  next_snapshot_ += std::chrono::duration_cast<Duration>(time / options_.snapshot_share);
}

void Pacing::note_check_in(Duration time) {
  // It is a moving average, since a single exchange is at the scheduler's mercy.
  check_in_cost_ += (time - check_in_cost_) / 4;
  note_delay(time);
}

// Snapshots keep half of their share, or the very shortest steps would never get one.
void Pacing::note_counting(Duration time) {
  const auto most = time_since_check_in_ * options_.snapshot_share / 2;
  note_delay(std::min(time, std::chrono::duration_cast<Duration>(most)));
}

}  // namespace dtrain::runtime
