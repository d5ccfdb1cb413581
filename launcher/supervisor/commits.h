#pragma once

#include <map>
#include <set>

#include "launcher/supervisor/copies.h"

namespace dtrain::launch {

/// The supervisor's account of snapshots: which are committed, which nodes hold them, and which are
/// on their way to the disk. It does no I/O.
///
/// A snapshot is committed once every rank has copied its part. Only then may a node let the one
/// before it go, so a whole snapshot exists at every moment.
class Commits {
 public:
  /// Tells `copies` of what is committed and saved, and appends to `actions`, in every later call.
  Commits(KnownCheckpoints known, Copies& copies, Actions& actions)
      : known_(std::move(known)), copies_(copies), actions_(actions) {}

  /// Goes on from another coordinator, to which answers may still be on their way.
  void adopt(const KnownCheckpoints& known, int next_attempt);

  /// Whether an attempt on `nodes` would find the snapshots of the last one.
  bool would_keep_snapshots(const std::vector<Node>& nodes) const;
  void begin_attempt(int number, const std::vector<Node>& nodes);

  void on_report(NodeId node, const SnapshotReport& report, Time now);
  void on_node_lost(NodeId node, Time now);

  struct Demand {
    bool only_owed = false;    ///< Only where a save that the ranks asked for has been lost.
    bool tries_again = false;  ///< For some time after its first failure.
  };
  /// Saves each committed snapshot that is not on the disk. Call it again at `deadline`.
  void save_all(const Demand& demand, Time now);
  bool is_saving() const { return !saves_.empty() || try_again_at_ != kNever; }
  Time deadline() const { return try_again_at_; }
  /// Stops waiting for the saves that are under way.
  void give_up(const std::string& reason, Time now);

  std::vector<LostSave> lost_saves() const;
  /// What went wrong, if a folder's last checkpoint is among those.
  std::optional<std::string> last_checkpoint_lost() const;

  bool took_part(NodeId node) const { return hosts_.contains(node); }
  const KnownCheckpoints& known() const { return known_; }

 private:
  struct Snapshot {
    runtime::SnapshotId id;
    std::int64_t step = 0;
    std::set<NodeId> nodes;
    int ranks = 0;
    bool is_on_disk = false;
    bool had_last_chance = false;
    bool is_for_disk = false;
    Time first_failure = kNever;
    Time last_failure;
  };

  struct Loss {
    std::string folder;
    LostSave save;
    bool is_owed = true;  ///< Nothing later has taken its place.
  };

  struct Save {
    Snapshot snapshot;
    std::set<NodeId> awaited;
    std::string warning;
    bool is_abandoned = false;
    bool is_wanted_again = false;
  };

  void handle(NodeId node, const runtime::SnapshotReady& ready, Time now);
  void handle(NodeId node, const runtime::SaveEnded& ended, Time now);
  void handle(NodeId node, const runtime::SaveWanted& wanted, Time now);
  void note_loss(const std::string& folder, std::int64_t step, const std::string& warning);
  Snapshot* find_committed(const runtime::SnapshotId& id);
  void begin_save(const Snapshot& snapshot);
  bool is_being_saved(const Snapshot& snapshot) const;
  void abandon(std::int64_t ticket, const std::string& warning);
  void close_if_done(std::int64_t ticket, Time now);
  void tell(const std::set<NodeId>& nodes, const SnapshotCommand& command);

  KnownCheckpoints known_;
  Copies& copies_;
  Actions& actions_;
  int attempt_ = -1;
  std::vector<NodeId> line_up_;
  std::map<NodeId, std::string> hosts_;
  std::map<std::pair<std::string, std::int64_t>, Snapshot> pending_;
  std::map<std::string, Snapshot> committed_;  // by series
  std::map<std::int64_t, Save> saves_;         // by ticket
  std::int64_t last_ticket_ = 0;
  std::vector<Loss> losses_;
  Time try_again_at_ = kNever;
};

}  // namespace dtrain::launch
