#pragma once

#include "launcher/clock.h"
#include "launcher/supervisor/actions.h"

namespace dtrain::launch {

/// What the job's start and its end wait for from the mirror. It does no I/O.
class MirrorWait {
 public:
  explicit MirrorWait(bool has_mirror) : phase_(has_mirror ? Phase::kStarting : Phase::kOver) {}

  bool is_starting() const { return phase_ == Phase::kStarting; }
  bool is_awaited() const { return is_starting() || phase_ == Phase::kFinishing; }
  void on_ready() { phase_ = Phase::kRunning; }

  /// Returns whether the job has to fail for it.
  bool on_ended(const std::string& problem) {
    const Phase was = std::exchange(phase_, Phase::kOver);
    if (was == Phase::kOver || problem.empty()) return false;
    problem_ = (was == Phase::kFinishing ? "the last checkpoint is not in " : "lost ") + problem;
    return true;
  }

  /// Returns whether the last checkpoint has arrived, or is given up.
  bool finish(const KnownCheckpoints& saved, Duration patience, Actions& actions, Time now) {
    if (phase_ == Phase::kRunning) {
      phase_ = Phase::kFinishing;
      due_at_ = now + patience;
      actions.emplace_back(FinishMirror{saved});
    }
    if (phase_ != Phase::kFinishing) return true;
    if (now < due_at_ && patience > Duration()) return false;
    problem_ = "the last checkpoint is not in the mirror: its upload was given up";
    return true;
  }

  Time deadline() const { return due_at_; }
  const std::string& problem() const { return problem_; }

 private:
  enum class Phase { kStarting, kRunning, kFinishing, kOver };

  Phase phase_;
  Time due_at_ = kNever;
  std::string problem_;
};

}  // namespace dtrain::launch
