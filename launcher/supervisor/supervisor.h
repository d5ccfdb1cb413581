#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launcher/supervisor/attempt.h"
#include "launcher/supervisor/checks.h"
#include "launcher/supervisor/commits.h"
#include "launcher/supervisor/interrupt.h"
#include "launcher/supervisor/membership.h"
#include "launcher/supervisor/mirror_wait.h"
#include "launcher/supervisor/recurrence.h"

namespace dtrain::launch {

struct SupervisorOptions {
  MembershipOptions membership;
  int max_restarts = 0;
  Duration max_backoff = std::chrono::seconds(1);
  Timeouts timeouts;
  HangPolicy hangs;
  int first_attempt = 0;  ///< A resumed run goes on counting.
  KnownCheckpoints known_checkpoints;
  bool keeps_copies = false;
  bool may_be_taken_over = false;
  std::string launch;
  bool fails_on_finding = false;
  bool has_mirror = false;
};

/// The one brain of a job: it holds the nodes, the attempt number, the restart budget and the
/// verdict. Between attempts it gathers nodes; an attempt begins only when the last one is over.
/// Before the job ends badly or moves to other nodes, it has the last committed snapshot saved.
///
/// It does no I/O and reads no clock. Its driver tells it what happened and when, carries out
/// `take_actions()`, and calls `on_tick` at `deadline()`.
class Supervisor {
 public:
  Supervisor(SupervisorOptions options, Time now);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  /// Returns why not, if the node cannot join. One that has lost an earlier coordinator of this job
  /// brings a `succession`, and the job goes on from that.
  std::optional<std::string> on_join(const Node& node, Time now,
                                     const Succession* succession = nullptr);
  /// The same, but nothing follows from it until the next event.
  std::optional<std::string> add(const Node& node, Time now,
                                 const Succession* succession = nullptr);
  void on_report(NodeId node, const NodeReport& report, Time now);
  void on_node_lost(NodeId node, const std::string& reason, Time now);

  /// The node can run no ranks, but still takes commands and can save its snapshots.
  void on_node_broken(NodeId node, const std::string& reason, Time now);
  /// Another node's launcher got a signal. It leaves if the job can spare it, and else all stop.
  void on_node_interrupted(NodeId node, int signal, Time now);
  void on_mpi_abort(int rank, std::int64_t code, Time now);
  /// This launcher got a signal that ends the job.
  void on_interrupt(int signal, Time now);
  /// This launcher got a signal that is meant for all ranks.
  void forward(int signal);
  /// Has the nodes report where their ranks are, for whoever listens. Returns how many were asked.
  int survey(Depth depth) { return attempt_ ? attempt_->survey(depth) : 0; }
  /// Has those ranks, or all, profile their next steps. Returns how many the job has.
  int profile(std::int64_t steps, const std::vector<int>& ranks);
  /// Ends a job that has not begun, because some of its hosts are unfit.
  void abandon(const std::string& problems, Time now);
  /// No attempt begins before this. The checkpoints are those that have been fetched.
  void on_mirror_ready(const KnownCheckpoints& fetched, Time now);
  /// The problem is empty if it has finished as it was told to.
  void on_mirror_ended(const std::string& problem, Time now);
  /// Kills the attempt and starts no other, since the job that this one stands in for has turned
  /// up.
  void give_way(Time now);
  bool has_given_way() const { return phase_ == Phase::kGivingWay && !attempt_; }
  void on_tick(Time now);

  /// What holds the job up, while it is stalled and left running.
  std::string stall() const { return attempt_ ? attempt_->stall() : ""; }

  std::optional<CopyStatus> copy_status(Time now) const { return copies_.status(now); }

  /// The ranks of earlier attempts have no right to run.
  int first_live_attempt() const {
    return attempt_ && !attempt_->is_being_killed() ? attempt_->number() : next_attempt_;
  }
  bool has_started_an_attempt() const { return nodes_.has_started_an_attempt(); }
  bool is_ending() const { return phase_ >= Phase::kEnding || interrupt_; }

  JobState state(Time now) const;
  /// Whether the nodes are to be told of `state`, before any further action is carried out.
  bool take_state_change() { return std::exchange(has_state_changed_, false); }

  Time deadline() const;
  Actions take_actions() { return std::exchange(actions_, {}); }

 private:
  enum class Phase {
    kWorking,  ///< It gathers nodes, or has an attempt on.
    kGivingWay,
    kEnding,  ///< The verdict is settled, and only saves may be left.
    kEnded
  };

  const Roster& roster() const { return nodes_.roster(); }
  void advance(Time now);
  void adopt(const Succession& succession, Time now);
  void gather(Time now);
  void end_attempt(Time now);
  void foretell(Time now);
  void record_failure(const Failure& failure);
  bool is_final(const Failure& failure) const;
  void plan_restart(const Failure& failure, Time now);
  bool save_snapshots(Time now);
  bool secure_state(Time now);
  void warm_spares();
  void on_probes_report(const NodeReport& report, Time now);
  void warn_of(const WorldMismatch& mismatch, Time now);
  void tell_findings(Time due, Time now);
  void condemn(FailureKind kind, std::string how, Time now);
  void on_spares_report(NodeId node, const NodeReport& report);
  void start_attempt(Time now);
  void dismiss_leavers(Time now);
  void finish(std::optional<Failure> failure);
  void conclude(Time now);
  Verdict judge(const std::optional<Failure>& failure, bool has_succeeded) const;
  Verdict verdict(Verdict::Status status, int exit_code) const;
  void record(const std::string& event, Record::Fields fields);

  SupervisorOptions options_;
  Actions actions_;
  Phase phase_ = Phase::kWorking;
  Membership nodes_;
  std::map<NodeId, int> leavers_;  // and their signals
  Watchdog watchdog_;
  std::optional<Attempt> attempt_;
  Copies copies_;
  Commits commits_;
  Ledger ledger_;
  Checks checks_;
  Recurrence recurrence_;
  std::set<std::string> noticed_;     // the subjects of the ranks' notices
  std::optional<Failure> condemned_;  // why the job fails, though its ranks may not
  RankImports imports_;
  int next_attempt_;
  int restarts_ = 0;
  int world_size_ = 0;
  Time attempt_began_;
  Time grow_at_ = kNever;
  int young_deaths_ = 0;  // in a row
  std::optional<Interrupt> interrupt_;
  Time saves_due_at_ = kNever;  // while they are all that the job waits for
  std::optional<Failure> failure_;
  MirrorWait mirror_;
  std::string warning_;
  std::vector<Leftover> leftovers_;
  int foretold_attempt_ = -1;
  bool may_restart_ = false;  // as the nodes have been told
  bool succeeded_ = false;
  bool has_given_up_ = false;  // the last save, at the user's wish
  bool has_state_changed_ = false;
};

}  // namespace dtrain::launch
