#pragma once

#include <optional>

#include "launcher/agent/activity.h"
#include "launcher/agent/probes.h"

namespace dtrain::launch {

/// An agent's view of one rank in one attempt: the signs that it is getting on, and the evidence
/// that it leaves.
class LocalRank {
 public:
  LocalRank(asio::io_context& io, const OutputTargets& targets, const Job& job, RankPlan plan,
            StreamEnds ends, const ProgressSlot& progress, Probes::Send send);
  ~LocalRank();
  LocalRank(const LocalRank&) = delete;
  LocalRank& operator=(const LocalRank&) = delete;

  const RankPlan& plan() const { return plan_; }
  RankOutput& output() { return output_; }
  Activity& activity() { return activity_; }
  Probes& probes() { return probes_; }
  int pid() const { return pid_; }
  bool has_ended() const { return has_ended_; }

  void on_started(int pid);
  void on_paused(bool paused) { is_paused_ = paused; }
  void on_lost_peer(RankEnd::LostPeer how) { lost_peer_ = how; }
  void on_error(const RecordedError& error) { error_ = error.to_json(); }
  RankEnd on_exited(int wait_status);

  /// How it would end, going by what its probe has said.
  RankEnd foreseen_end();

  /// With `cpu_counts`, having used the CPU since the last call is progress too.
  RankProgress inspect(Depth depth, bool cpu_counts);

 private:
  RankEnd with_evidence(RankEnd end);

  RankPlan plan_;
  const ProgressSlot& progress_;
  bool will_report_;  // so that silence in `progress_` is start-up
  bool has_hang_timeout_;
  RankOutput output_;
  Activity activity_;
  Probes probes_;
  int pid_ = 0;
  bool is_paused_ = false;
  bool has_ended_ = false;
  RankEnd::LostPeer lost_peer_ = RankEnd::LostPeer::kNone;
  std::string error_;  // as its error file would have it
};

}  // namespace dtrain::launch
