#pragma once

#include <optional>

#include "dtrain/text.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {

/// Judges a failure by those before it: whether its steps are worth a replay, and whether another
/// restart would only repeat it. It does no I/O.
class Recurrence {
 public:
  /// Takes each failed attempt's failure in turn.
  Failure judge(Failure failure) {
    const bool is_same = last_ && failure.step && failure.step == last_->step &&
                         failure.kind == last_->kind && failure.message == last_->message;
    count_ = is_same ? count_ + 1 : 1;
    if (is_same && failure.kind == FailureKind::kException) {
      failure.context.push_back(strf("it has come at the same step {} times in a row", count_));
      if (failure.is_repeatable && !failure.samples.empty() && failure.samples == last_->samples) {
        failure.context.back() += ", with the same samples, so a restart would not help";
        failure.permanent = true;
      }
    }
    // State that is not finite is found some steps late, and on every rank that it has spread to.
    const bool wants_replay = failure.kind == FailureKind::kNotFinite && failure.is_guess &&
                              failure.step > std::exchange(replay_until_, 0);
    if (wants_replay) {
      failure.permanent = false;
      wanted_until_ = failure.step.value_or(0);
    }
    last_ = failure;
    return failure;
  }

  /// The last step that the next attempt is to watch, or 0.
  std::int64_t wanted_until() const { return wanted_until_; }
  std::int64_t begin_attempt() { return replay_until_ = std::exchange(wanted_until_, 0); }

 private:
  std::optional<Failure> last_;
  int count_ = 0;
  std::int64_t wanted_until_ = 0;
  std::int64_t replay_until_ = 0;
};

}  // namespace dtrain::launch
