#pragma once

#include <optional>

#include "launcher/output/rank_output.h"
#include "launcher/supervisor/messages.h"
#include "runtime/error_file.h"
#include "runtime/progress.h"

namespace dtrain::launch {

/// An agent's view of one rank in one attempt: the signs that it is getting on, and the evidence
/// that it leaves.
class LocalRank {
 public:
  /// `will_report` says that silence in `progress` is start-up, not a program that never reports.
  LocalRank(asio::io_context& io, const OutputTargets& targets, RankPlan plan,
            const ProgressSlot& progress, bool will_report);
  ~LocalRank();
  LocalRank(const LocalRank&) = delete;
  LocalRank& operator=(const LocalRank&) = delete;

  const RankPlan& plan() const { return plan_; }
  RankOutput& output() { return output_; }
  int pid() const { return pid_; }
  bool has_ended() const { return has_ended_; }

  void on_started(int pid);
  void on_paused(bool paused) { is_paused_ = paused; }
  void on_error(const RecordedError& error) { error_ = error.to_json(); }
  RankEnd on_exited(int wait_status);

  /// Whether it has ever written, reported or touched its heartbeat file.
  bool has_shown_progress();

  /// With `cpu_counts`, having used the CPU since the last call is progress too.
  RankProgress inspect(bool cpu_counts);

  /// Returns whether SIGURG would now make it write its stacks.
  bool prepare_for_stacks();

  /// What it has written since `prepare_for_stacks`.
  std::string stacks() const;

 private:
  void look_for_progress(Time now);

  RankPlan plan_;
  const ProgressSlot& progress_;
  bool will_report_;
  RankOutput output_;
  int pid_ = 0;
  bool is_paused_ = false;
  bool has_ended_ = false;
  std::string error_;  // as its error file would have it
  Time last_busy_;     // its start, or its latest use of the CPU that counted
  std::optional<Time> last_progress_;
  fs::file_time_type heartbeat_ = fs::file_time_type::min();
  std::int64_t cpu_ticks_ = 0;
  std::optional<std::uintmax_t> stacks_start_;
};

}  // namespace dtrain::launch
