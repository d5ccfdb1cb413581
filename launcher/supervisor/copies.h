#pragma once

#include <map>
#include <set>

#include "launcher/clock.h"
#include "launcher/supervisor/actions.h"
#include "launcher/supervisor/recovery_plan.h"

namespace dtrain::launch {

/// The supervisor's account of the second copy of the state. It does no I/O.
///
/// In a round, each node sends its part of the committed snapshot to the next node. Only when all
/// have done so may they let the snapshot of the round before go. So at every moment one snapshot
/// is whole even without any one node. After a loss, it is the nodes that say what is left,
/// and whatever has only one holder is copied again at once.
class Copies {
 public:
  /// Appends to `actions`, in every later call. Unless `is_enabled`, it never does anything.
  Copies(bool is_enabled, Actions& actions) : is_enabled_(is_enabled), actions_(actions) {}

  /// Answers to an earlier coordinator may still be on their way.
  void adopt(const Marks& marks, int next_attempt);
  const Marks& marks() const { return marks_; }

  void on_join(const Node& node, bool is_spare);
  void on_node_lost(NodeId node);
  /// Returns whether the marks have changed.
  bool on_report(NodeId node, const runtime::CopyReport& report, Time now);

  void on_committed(const runtime::SnapshotId& id, std::int64_t step, std::set<NodeId> nodes);
  /// The ranks keep no more snapshots, and may need the memory of the last that was copied.
  void on_transient(const runtime::SnapshotId& id);
  void on_saved(NodeId home, const runtime::HeldCheckpoint& checkpoint);

  /// Whether some folder's newest state is only in copies.
  bool is_recovering() const { return has_lost_a_part_ || !recovering_.empty(); }
  bool is_recovering(const std::string& folder) const { return recovering_.contains(folder); }
  bool has_copy(const std::string& folder) const;

  /// Asks the nodes what they hold, and returns whether all have answered, or had time to.
  bool list_holdings(Time now, Duration patience);
  /// Follows that, and returns whether the attempt is to wait for a node that has later state. It
  /// waits `for_all` if the nodes hold nothing, though a checkpoint was saved.
  bool awaits_state(Time now, Duration patience, std::optional<Duration> for_all);
  /// What they hold may change before it is needed.
  void stop_listing();
  /// Returns what its ranks are to restore, if holdings were listed for it.
  std::vector<runtime::Recovery> begin_attempt(int number, const std::vector<Node>& nodes,
                                               bool is_first_of_job);
  void end_attempt() { is_attempt_on_ = false; }

  /// Follows `list_holdings`, and has each snapshot that is only in copies saved, once.
  void save_from_copies(NodeId saver);
  bool is_writing() const { return !writes_.empty(); }
  void give_up();

  void advance(Time now);
  Time deadline() const;
  std::optional<CopyStatus> status(Time now) const;

 private:
  using Plans = std::map<std::string, PlannedRecovery>;  // by folder

  struct Snapshot {
    runtime::SnapshotId id;
    std::int64_t step = 0;
    std::set<NodeId> nodes;
    Time committed_at = kNever;  // until the next `advance`
  };

  struct Round {
    Snapshot snapshot;
    std::int64_t ticket = 0;
    std::set<NodeId> awaited;
    std::set<NodeId> involved;
  };

  /// A checkpoint on its way to a node's disk.
  struct Write {
    NodeId node = 0;
    std::optional<NodeId> home;  // none if it is made from copies
    runtime::HeldCheckpoint checkpoint;
  };

  struct Folder {
    std::optional<Snapshot> uncopied;
    std::optional<Round> round;
    std::optional<Snapshot> copied;
    std::set<NodeId> holders;  // of that one
    Time rests_until;
    bool has_failed = false;
    std::optional<Write> next_write;
    std::optional<Write> last_write;
  };

  struct Member {
    std::string host;
    std::optional<runtime::CopyEndpoint> endpoint;
    std::int64_t listing = 0;               // the ticket that it was last asked with
    std::optional<runtime::Holdings> held;  // its answer, with the parts that it has been passed
    Time due_at = kNever;
  };

  /// A part that only one node had, on its way to a second.
  struct Repair {
    NodeId from = 0;
    NodeId to = 0;
    runtime::HeldPart part;
  };

  void handle(NodeId node, const runtime::Holdings& holdings, Time now);
  void handle(NodeId node, const runtime::CopyEnded& ended, Time now);
  void end_write(const Write& write, const runtime::CopyEnded& ended);
  Plans plan() const;
  std::optional<std::pair<std::int64_t, std::int64_t>> find_setback(const Plans& plans) const;
  void repair();
  void pass_on(const runtime::SnapshotId& id, const PlannedRecovery::Part& lone);
  void copy_checkpoint_if_lone(const PlannedRecovery& plan);
  void copy_again_without(NodeId holder, Folder& folder);
  std::optional<NodeId> holder_for(NodeId node) const;
  Time deadline_of(const Folder& folder) const;
  void begin_round(Folder& folder);
  void drop_round(Folder& folder);
  void begin_write(Folder& folder);
  void ask(NodeId node);
  void tell(NodeId node, const runtime::CopyCommand& command);
  void warn(NodeId node, const std::string& what);

  bool is_enabled_;
  Actions& actions_;
  int attempt_ = 0;
  std::int64_t last_ticket_ = 0;
  std::map<NodeId, Member> members_;
  std::vector<NodeId> line_up_;
  std::map<std::string, Folder> folders_;
  std::map<std::int64_t, Write> writes_;  // by ticket

  std::int64_t first_fresh_listing_ = 0;  // 0 unless holdings are being listed
  Time listing_due_at_ = kNever;
  std::optional<Time> awaits_state_since_;
  Time state_due_at_ = kNever;
  std::map<std::int64_t, Repair> repairs_;  // by ticket
  Marks marks_;
  std::set<std::string> recovering_;
  bool is_attempt_on_ = false;
  bool has_lost_a_part_ = false;
  bool needs_repair_ = false;
  bool has_saved_from_copies_ = false;
  bool has_warned_ = false;
};

}  // namespace dtrain::launch
