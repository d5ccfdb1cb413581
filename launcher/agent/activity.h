#pragma once

#include <optional>

#include "dtrain/config/launch_options.h"
#include "launcher/output/rank_output.h"
#include "runtime/rank/progress.h"

namespace dtrain::launch {

/// Tells how long one rank has gone without the progress that the job's options count.
class Activity {
 public:
  /// All must outlive this.
  Activity(const LaunchOptions& options, const RankPlan& plan, const RankOutput& output,
           const ProgressSlot& slot)
      : options_(options), plan_(plan), output_(output), slot_(slot) {}

  void on_started(int pid, Time now);

  /// Whether it has shown a step, a phase or a collective.
  bool is_training() const { return slot_.last_sign_of_life != 0 || slot_.last_collective != 0; }

  /// Whether start-up is over. A collective does not say so, as compiling may follow it.
  bool has_shown_progress(Time now);

  /// With `cpu_counts`, having used the CPU since the last call is progress too.
  Duration idle_for(bool cpu_counts, Time now);

  /// Whether its processes' main threads have computed, or they have moved data, of late. The calls
  /// that ask are what it measures between.
  bool is_busy(Time now);

 private:
  struct Effort {
    Time at;
    std::int64_t cpu_ticks = 0;
    std::int64_t bytes = 0;
  };

  bool counts(ProgressSource source) const;
  std::optional<Time> last_progress(Time now);

  const LaunchOptions& options_;
  const RankPlan& plan_;
  const RankOutput& output_;
  const ProgressSlot& slot_;
  int pid_ = 0;
  Time last_busy_;  // its start, or its latest use of the CPU that counted
  std::int64_t cpu_ticks_ = 0;
  fs::file_time_type heartbeat_ = fs::file_time_type::min();
  std::optional<Time> last_heartbeat_;
  Effort effort_;
  bool is_busy_ = false;
};

}  // namespace dtrain::launch
