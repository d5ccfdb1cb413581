#include "runtime/session/check_in.h"

#include <algorithm>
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
constexpr std::chrono::seconds kTimeToFindGoodPlace(3);
constexpr std::chrono::minutes kLongWithoutGoodPlace(5);

}  // namespace

void CheckIn::Steps::merge(const Steps& other) {
  least = std::min(least, other.least);
  most = std::max(most, other.most);
}

void CheckIn::Vote::merge(const Vote& other) {
  // SIGTERM also stands for an order whose signal is still on its way, so any other wins.
  stop_signal = stop_signal == 0 || other.stop_signal == 0
                    ? stop_signal + other.stop_signal
                    : std::min(stop_signal, other.stop_signal);
  is_asked_to_save = is_asked_to_save || other.is_asked_to_save;
  can_snapshot = can_snapshot && other.can_snapshot;
  is_busy = is_busy || other.is_busy;
  nanoseconds = std::min(nanoseconds, other.nanoseconds);
  place = std::max(place, other.place);
  all_end_pass = all_end_pass && other.all_end_pass;
  any_has_left = any_has_left || other.any_has_left;
  all_have_left = all_have_left && other.all_have_left;
  steps.merge(other.steps);
}

void CheckIn::Copies::merge(const Copies& other) {
  are_whole = are_whole && other.are_whole;
  if (alike != other.alike) alike.reset();
  if (other.not_finite && (!not_finite || other.not_finite->rank < not_finite->rank))
    not_finite = other.not_finite;
  balance += other.balance;
  if (!shortage) shortage = other.shortage;
  is_live = is_live || other.is_live;
  steps.merge(other.steps);
}

bool CheckIn::end_step(std::int64_t step, Duration time) {
  const auto passes = [&](std::int64_t every) { return every > 0 && step / every > step_ / every; };
  // A framework's steps may come several at a time. One that follows a stop must not be lost.
  is_save_due_ = stop_signal_ != 0 || passes(options_.every_steps) || passes(options_.keep_every);
  step_ = step;
  ++steps_since_check_in_;
  time_since_check_in_ += time;
  return is_save_due_ || step >= next_check_in_;
}

// It is at most twice as many as last time, in case the first steps were unusually quick.
std::int64_t CheckIn::steps_until_next_check_in() const {
  const std::int64_t steps = std::max<std::int64_t>(steps_since_check_in_, 1);
  const Duration between =
      std::clamp<Duration>(kCheckInBudget * check_in_cost_, kBetweenCheckIns, kMostBetweenCheckIns);
  const std::int64_t fitting = between * steps / std::max(time_since_check_in_, Duration(1));
  return std::clamp<std::int64_t>(fitting, 1, std::min(2 * steps, kMostStepsBetweenCheckIns));
}

CheckIn::Vote CheckIn::vote(Vote own, Time now) {
  has_asked_to_save_ = own.is_asked_to_save =
      own.is_asked_to_save && now >= std::exchange(ignores_requests_until_, {});
  own.nanoseconds = std::chrono::nanoseconds(own_cost_).count();
  own.all_end_pass = own.place == Place::kEndOfPass;
  own.all_have_left = own.any_has_left;
  own.steps = {step_, step_};
  return own;
}

CheckIn::Decision CheckIn::decide(const Vote& all, Time now) {
  const std::chrono::nanoseconds cost(all.nanoseconds);
  // It is a moving average, since a single exchange is at the scheduler's mercy.
  check_in_cost_ += (cost - check_in_cost_) / 4;
  note_delay(cost);
  const std::chrono::duration<double> between_saves(options_.every_seconds);
  const bool is_old =
      options_.every_seconds > 0 && now - saved_at_ >= between_saves && !all.is_busy;
  const int signal = stop_signal_ != 0 ? stop_signal_ : all.stop_signal;
  const Decision wanted{
      .stop_signal = signal,
      .save = is_save_due_ || is_save_owed_ || signal != 0 || all.is_asked_to_save || is_old,
      .snapshot = now >= next_snapshot_ && all.can_snapshot,
      .was_asked_to_save = all.is_asked_to_save,
      .steps_to_next = steps_until_next_check_in(),
      .nanoseconds = all.nanoseconds,
      .common_step = all.all_have_left ? std::optional(all.steps.most) : std::nullopt};
  if (all.place != Place::kGood || all.any_has_left != all.all_have_left)
    return postpone(wanted, all, now);
  postponed_since_.reset();
  return wanted;
}

CheckIn::Decision CheckIn::postpone(Decision wanted, const Vote& all, Time now) {
  Decision decision = wanted;
  decision.save = decision.snapshot = false;
  decision.is_postponed = true;
  decision.is_save_owed = wanted.save;
  decision.is_stop_pending = wanted.stop_signal != 0;
  decision.checks_in_at_next_pass = all.all_end_pass && (wanted.save || wanted.snapshot);
  // Check-ins at a fixed distance could fall into every accumulation.
  if (all.place != Place::kGood && !postponed_since_) postponed_since_ = now;
  const Duration waited = now - postponed_since_.value_or(now);
  if (waited < kTimeToFindGoodPlace || decision.is_stop_pending) decision.steps_to_next = 1;
  decision.is_overdue = waited >= kLongWithoutGoodPlace && !std::exchange(was_overdue_, true);
  if (!decision.is_stop_pending) return decision;

  if (!stop_pending_since_) stop_pending_since_ = now;
  // The code that ends an epoch may take long, and is not worth the wait for a few steps.
  const bool has_recent = last_snapshot_ && now - *last_snapshot_ < kTimeToFindGoodPlace;
  const bool gives_up = stop_signal_ != 0 || now - *stop_pending_since_ >= kTimeToFindGoodPlace ||
                        (all.all_end_pass && has_recent && all.can_snapshot);
  // A rank that has left may be matching the others' collectives, and cannot stop with them.
  if (!gives_up || all.any_has_left) decision.stop_signal = 0;
  return decision;
}

void CheckIn::forget_stop() {
  stop_signal_ = 0;
  stop_pending_since_.reset();
}

void CheckIn::adopt(const Decision& decision, Time now) {
  // One signal to the launcher reaches the ranks a moment apart, and must not save twice.
  if (decision.was_asked_to_save && !has_asked_to_save_)
    ignores_requests_until_ = now + std::chrono::seconds(1);
  steps_since_check_in_ = 0;
  time_since_check_in_ = {};
  step_ = decision.common_step.value_or(step_);
  is_save_owed_ = decision.is_save_owed;
  next_check_in_ = step_ + decision.steps_to_next;
  stop_signal_ = decision.stop_signal;
  is_save_due_ = false;
}

CheckIn::Judgement CheckIn::judge(const Copies& all, bool is_for_disk, bool may_keep_apart) const {
  if (all.steps.least != all.steps.most) return Judgement::kRefuseSteps;
  if (all.not_finite)
    return is_for_disk || !options_.watches_loss ? Judgement::kRefuse : Judgement::kDrop;
  if ((!all.alike || all.balance != 0) && may_keep_apart) return Judgement::kDivideNothing;
  return all.are_whole ? Judgement::kKeep : Judgement::kDrop;
}

void CheckIn::note_snapshot(Time began, Time ended, bool is_for_disk, Duration comparing) {
  last_snapshot_ = ended;
  began += std::min(comparing, (ended - began) / 3);
  next_snapshot_ = std::clamp(next_snapshot_, began - kMostSavedUp, began);
  // One slow snapshot, such as the first, says little about the next.
  note_delay(std::min(ended - began, kMostOverLast * std::exchange(last_cost_, ended - began)));
  if (is_for_disk) saved_at_ = ended;
}

void CheckIn::note_delay(Duration time) {
  next_snapshot_ += std::chrono::duration_cast<Duration>(time / options_.snapshot_share);
}

// Snapshots keep half of their share, or the very shortest steps would never get one.
void CheckIn::note_counting(Duration time) {
  const auto most = time_since_check_in_ * options_.snapshot_share / 2;
  note_delay(std::min(time, std::chrono::duration_cast<Duration>(most)));
}

}  // namespace dtrain::runtime
