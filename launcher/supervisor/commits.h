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

  void on_report(NodeId node, const SnapshotReport& report);
  void on_node_lost(NodeId node);

  /// Saves each committed snapshot that is not on the disk. None is tried twice in this way.
  void save_all();
  bool is_saving() const { return !saves_.empty(); }
  /// Stops waiting for the saves that are under way.
  void give_up(const std::string& reason);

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
  };

  struct Save {
    Snapshot snapshot;
    std::set<NodeId> awaited;
    std::string warning;
    bool is_abandoned = false;
  };

  void handle(NodeId node, const runtime::SnapshotReady& ready);
  void handle(NodeId node, const runtime::SaveEnded& ended);
  void begin_save(const Snapshot& snapshot);
  bool is_being_saved(const Snapshot& snapshot) const;
  void abandon(std::int64_t ticket, const std::string& warning);
  void close_if_done(std::int64_t ticket);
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
};

}  // namespace dtrain::launch
