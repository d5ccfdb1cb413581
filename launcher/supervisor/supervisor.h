#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launcher/supervisor/adoption.h"
#include "launcher/supervisor/attempt.h"
#include "launcher/supervisor/checks.h"
#include "launcher/supervisor/commits.h"
#include "launcher/supervisor/interrupt.h"
#include "launcher/supervisor/recurrence.h"
#include "launcher/supervisor/strikes.h"

namespace dtrain::launch {

struct MembershipOptions {
  int min_nodes = 1;
  int max_nodes = 1;
  /// Hosts that the launcher starts itself. The first attempt waits for all of them.
  std::vector<std::string> expected;
  /// Whether a lost node is worth waiting for, as it is unless it is the job's only one.
  bool nodes_can_return = false;
  Duration join_timeout = std::chrono::minutes(10);
  /// How long to wait for more nodes after one has joined, if there is room for more.
  Duration last_call = std::chrono::seconds(3);
  Authority::Basis authority = Authority::Basis::kSoleCoordinator;
};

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
  void on_tick(Time now);

  /// What holds the job up, while it is stalled and left running.
  std::string stall() const { return attempt_ ? attempt_->stall() : ""; }

  std::optional<CopyStatus> copy_status(Time now) const { return copies_.status(now); }

  /// The ranks of earlier attempts have no right to run.
  int first_live_attempt() const {
    return attempt_ && !attempt_->is_being_killed() ? attempt_->number() : next_attempt_;
  }
  bool has_started_an_attempt() const { return attempts_ > 0; }

  JobState state(Time now) const;
  /// Whether the nodes are to be told of `state`, before any further action is carried out.
  bool take_state_change() { return std::exchange(has_state_changed_, false); }

  Time deadline() const;
  Actions take_actions() { return std::exchange(actions_, {}); }

 private:
  enum class Mirror { kStarting, kRunning, kFinishing, kOver };

  void advance(Time now);
  void adopt(const Succession& succession, Time now);
  void gather(Time now);
  bool has_enough_nodes() const;
  int nodes_needed() const;
  Time gathering_ends_at() const;
  Time start_time() const;
  void end_attempt(Time now);
  void foretell(Time now);
  void record_failure(const Failure& failure);
  bool is_final(const Failure& failure) const;
  void plan_restart(const Failure& failure, Time now);
  void judge_host();
  bool save_snapshots(Time now);
  bool secure_state(Time now);
  bool finish_mirror(Time now);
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
  Roster roster_;
  std::map<NodeId, int> leavers_;  // and their signals
  Watchdog watchdog_;
  std::optional<Attempt> attempt_;
  std::vector<Node> line_up_;  // of the latest attempt
  Copies copies_;
  Commits commits_;
  Ledger ledger_;
  Strikes strikes_;
  Checks checks_;
  Recurrence recurrence_;
  std::set<std::string> noticed_;     // the subjects of the ranks' notices
  std::optional<Failure> condemned_;  // why the job fails, though its ranks may not
  std::optional<Adoption> adoption_;
  RankImports imports_;
  int next_attempt_;
  int attempts_ = 0;
  int restarts_ = 0;
  int world_size_ = 0;
  Time phase_began_;  // the attempt, or the gathering
  Time not_before_;
  Time last_join_;
  Time tell_at_;
  Time grow_at_ = kNever;
  int young_deaths_ = 0;  // in a row
  std::optional<Interrupt> interrupt_;
  Time saves_due_at_ = kNever;  // while they are all that the job waits for
  std::optional<Failure> failure_;
  Mirror mirror_;
  Time mirror_due_at_ = kNever;
  std::string mirror_problem_;
  std::string warning_;
  std::vector<Leftover> leftovers_;
  int foretold_attempt_ = -1;
  bool may_restart_ = false;  // as the nodes have been told
  bool succeeded_ = false;
  bool has_given_up_ = false;  // the last save, at the user's wish
  bool is_ending_ = false;     // the verdict is settled, and only saves may be left
  bool has_ended_ = false;
  bool has_state_changed_ = false;
};

}  // namespace dtrain::launch
