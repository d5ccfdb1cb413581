#pragma once

#include <list>
#include <set>

#include "runtime/storage/store.h"
#include "runtime/transfer/recovery.h"

namespace dtrain::runtime {

/// A node's side of keeping the state on two nodes: it copies its own part to a peer, holds a
/// peer's, and serves both to whoever goes on after a loss.
///
/// All calls come from the thread of the SnapshotStore, and none waits for a disk or a network.
class Replicator {
 public:
  struct Options {
    std::string secret;
    int cores = 1;
  };

  /// `store` must outlive it.
  Replicator(SnapshotStore& store, const Options& options, Background::Post post,
             std::function<void(const CopyReport&)> report);
  ~Replicator() { abandon_all(); }
  Replicator(const Replicator&) = delete;
  Replicator& operator=(const Replicator&) = delete;

  /// `address` is where the other nodes reach this one. Call this before ListHoldings.
  void serve(const std::string& address, const fs::path& run_dir);

  void execute(const CopyCommand& command);
  void abandon_all();

  void begin_attempt(std::vector<Recovery> recoveries) { recoveries_ = std::move(recoveries); }
  /// A rank opens a folder. Returns where its state is, if other nodes had it last.
  std::optional<RecoveryOffer> on_open(const std::string& key, const channel::Home& home,
                                       bool is_home);
  void on_committed(const SnapshotId& id);
  void on_closed(const std::string& series);

 private:
  struct Transfer {
    SnapshotId id;
    std::stop_source stop;
  };
  using Work = std::function<CopyEnded(const std::stop_token&)>;

  void handle(const ListHoldings& list);
  void handle(const CopySnapshot& copy);
  void handle(const CopyCheckpoint& copy);
  void handle(const SaveFromCopies& save);
  void handle(const DropOlderCopies& drop);
  void handle(const DropCopy& drop);

  std::optional<SnapshotPart> shelve(const SnapshotId& id);
  void remove_if(const std::function<bool(const SnapshotId&)>& matches);
  void transfer(std::int64_t ticket, const SnapshotId& id, Work work);

  SnapshotStore& store_;
  std::string key_;
  int cores_;
  std::function<void(const CopyReport&)> report_;
  std::shared_ptr<Shelf> shelf_ = std::make_shared<Shelf>();
  std::shared_ptr<FrozenChecks> checks_ = std::make_shared<FrozenChecks>();
  std::optional<TransferServer> server_;
  CopyEndpoint endpoint_;
  std::vector<Recovery> recoveries_;
  std::set<std::string> closed_folders_;
  std::list<Transfer> transfers_;
  Background background_;
};

}  // namespace dtrain::runtime
