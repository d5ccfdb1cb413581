#pragma once

#include <array>
#include <chrono>
#include <cstdint>

namespace dtrain::runtime {

/// When ranks check in with each other, and what they then agree to do. It does no I/O and reads
/// no clock.
///
/// At a check-in every rank casts a vote, and all decide from the sum of the votes. Only the leader
/// looks at the time, so the ranks cannot disagree.
class Pacing {
 public:
  using Time = std::chrono::steady_clock::time_point;
  using Duration = Time::duration;

  struct Options {
    bool is_leader = false;
    std::int64_t every_steps = 0;  ///< For both, 0 is never.
    double every_seconds = 0;
    double snapshot_share = 1.0 / 150;  ///< Of the time, at most.
  };

  struct Situation {
    bool is_asked_to_stop = false;
    bool is_asked_to_save = false;
    /// It has a free slot, in memory that a restart would find.
    bool can_snapshot = false;
  };

  using Vote = std::array<double, 6>;

  struct Decision {
    bool stop = false;
    bool save = false;
    bool snapshot = false;
  };

  Pacing(const Options& options, Time now)
      : options_(options), saved_at_(now), next_snapshot_(now) {}

  void note_step(Duration time);
  bool is_save_due(std::int64_t step) const;
  bool is_check_in_due(std::int64_t step) const { return step >= next_check_in_; }

  Vote vote(const Situation& situation, Time now);
  Decision decide(std::int64_t step, const Vote& sum, Time now);

  /// The ranks stood still from `began` to `ended` to copy their state.
  void note_snapshot(Time began, Time ended, bool is_for_disk);
  /// Snapshots have cost this much more, as when a copy from a GPU holds up the next update.
  void note_delay(Duration time);
  /// Where a check-in is costly, it is counted with the snapshots, and the next comes later.
  void note_check_in(Duration time);
  /// What it cost just to count the steps since the last check-in. This comes before `decide`.
  void note_counting(Duration time);

 private:
  std::int64_t steps_until_next_check_in() const;

  Options options_;
  std::int64_t next_check_in_ = 0;
  std::int64_t steps_since_check_in_ = 0;
  Duration time_since_check_in_{};
  Time saved_at_;
  Time next_snapshot_;
  Duration last_cost_{};
  Duration check_in_cost_{};
  bool has_asked_to_save_ = false;
  Time ignores_requests_until_;
};

}  // namespace dtrain::runtime
