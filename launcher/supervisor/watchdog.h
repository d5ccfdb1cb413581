#pragma once

#include <optional>

#include "launcher/clock.h"
#include "launcher/supervisor/history.h"

namespace dtrain::launch {

struct HangPolicy {
  /// Without progress on any rank. If it is learned, this is the least that it may be.
  std::optional<Duration> timeout;
  bool learns = false;
  /// Otherwise a stall is only diagnosed, which a learning watchdog does at half the timeout.
  bool ends_attempt = true;
  /// How often it looks at a job that is getting on. Without this it looks only when a hang is due.
  std::optional<Duration> interval;
};

/// Decides from the ranks' progress whether a job has stalled. It outlives attempts, since it
/// learns from the pauses that the job has come out of. It does no I/O.
class Watchdog {
 public:
  enum class Finding { kMoving, kStalled, kHung };

  explicit Watchdog(HangPolicy policy) : policy_(policy) {}

  void begin_attempt() { idle_ = excused_ = {}; }

  /// That much of the present pause was no fault of the job's.
  void excuse(Duration time) { excused_ += time; }
  void excuse_all() { excuse(std::chrono::days(365)); }

  /// `running` are the ranks that have not ended, each with its latest progress.
  Finding look(const History& history, const std::vector<int>& running);

  /// None if it never looks.
  std::optional<Duration> until_next_look() const;
  Depth depth_of_next_look() const;

  /// As of the last look.
  Duration idle() const { return idle_; }
  /// After which a job that is not busy has hung. None if nothing ends a hang.
  std::optional<Duration> limit() const;
  bool learns() const { return policy_.learns; }

 private:
  Duration patience() const;

  HangPolicy policy_;
  Duration longest_pause_{};
  Duration idle_{};
  Duration excused_{};
};

}  // namespace dtrain::launch
