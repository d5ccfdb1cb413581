#pragma once

#include <list>
#include <set>

#include "runtime/storage/store.h"

namespace dtrain::runtime {

/// A node's SnapshotStore, and its side of keeping the state on two nodes: it copies its own part
/// to a peer, holds a peer's, and serves both to whoever goes on after a loss.
///
/// All calls come from one thread, and whatever blocks is left to the mover.
class Replicator {
 public:
  /// `mover` must outlive it.
  Replicator(Mover& mover, SnapshotStore::Callbacks callbacks,
             std::function<void(const CopyReport&)> report);
  ~Replicator() { abandon_all(); }

  SnapshotStore& store() { return store_; }

  /// `address` is where the other nodes reach this one. Call this before ListHoldings.
  void serve(const std::string& address, const fs::path& run_dir);

  void begin_attempt(SnapshotStore::Attempt attempt, std::vector<Recovery> recoveries);
  void execute(const SnapshotCommand& command);
  void execute(const CopyCommand& command);

  /// Gives up the saves and the copies that are under way.
  void abandon_all();

 private:
  struct Transfer {
    SnapshotId id;
    std::stop_source stop;
  };

  std::optional<RecoveryOffer> on_open(const std::string& key, const channel::Home& home,
                                       bool is_home);
  void list(std::int64_t ticket);
  std::optional<SnapshotPart> shelve(const SnapshotId& id);
  void remove_if(const std::function<bool(const SnapshotId&)>& matches);
  void transfer(std::int64_t ticket, const CopyCommand& order, const SnapshotPart& part = {});

  Mover& mover_;
  Shelf& shelf_ = *mover_.shelf;
  SnapshotStore store_;
  std::function<void(const CopyReport&)> report_;
  ServerEndpoint own_;
  std::vector<Recovery> recoveries_;
  std::set<std::string> closed_folders_;
  std::list<Transfer> transfers_;
};

}  // namespace dtrain::runtime
