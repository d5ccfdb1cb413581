#pragma once

#include <functional>
#include <future>
#include <memory>

#include "dtrain/random_id.h"
#include "runtime/snapshot/messages.h"
#include "runtime/snapshot/slot_table.h"
#include "runtime/storage/messages.h"
#include "runtime/storage/mover.h"
#include "runtime/transfer/save.h"

namespace dtrain::runtime {

/// The name of the files in memory that hold snapshots.
inline constexpr const char* kSlotFileName = "dtrain-snapshot";

/// A node's snapshots: the memory that ranks copy their state into, and its way to the disk. It
/// lives in the agent, where it outlives the ranks, or else in the rank itself.
///
/// All calls come from one thread, and none of them waits for a disk or a network. That is the
/// work of its mover.
class SnapshotStore {
 public:
  struct Callbacks {
    std::function<void(int client, const channel::Reply&)> send;
    std::function<void(const SnapshotReport&)> report;
  };
  /// For a node that keeps copies. A `key` stands for a checkpoint folder.
  struct Watcher {
    /// Returns where the folder's state is, if other nodes had it last.
    std::function<std::optional<RecoveryOffer>(const std::string& key, const channel::Home&,
                                               bool is_home)>
        on_open;
    std::function<void(const std::string& key)> on_closed;
  };

  /// `mover` must outlive it.
  SnapshotStore(Mover& mover, Callbacks callbacks, Watcher watcher = {});
  /// Abandons the saves that are under way, without waiting for them.
  ~SnapshotStore();
  SnapshotStore(const SnapshotStore&) = delete;
  SnapshotStore& operator=(const SnapshotStore&) = delete;

  struct Attempt {
    int number = 0;
    /// The committed snapshots are of use only if every rank is on the node where it was.
    bool keeps_snapshots = false;
    fs::path run_dir;
    std::map<std::string, KnownCheckpoint> known;  ///< By folder, relative to `run_dir`.
    fs::path outbox;                               ///< As in SaveRequest.
    std::string id = random_id();                  ///< Makes the names of its series unique.
  };
  /// Call this when no rank of an earlier attempt is left.
  void begin_attempt(Attempt attempt);

  /// Throws an exception if the request is out of turn; the client should then be cut off.
  void on_request(int client, const channel::Request& request);
  void on_client_gone(int client);

  void execute(const CommitSnapshot& commit);
  void execute(const SaveSnapshot& save);
  void execute(const AbandonSave& abandon);

  void abandon_saves();
  void guard_saves_with(std::shared_ptr<const Fence> fence) { fence_ = std::move(fence); }

  std::vector<SnapshotId> list_committed() const;
  /// Keeps ranks from reusing this node's part of a committed snapshot, until `let_go`.
  std::optional<SnapshotPart> hold(const SnapshotId& id);
  void let_go(const SnapshotId& id);

 private:
  struct Series;
  struct Client;

  void handle(int client, const channel::Open& open);
  void handle(int client, const channel::SlotFilled& filled);
  void handle(int client, const channel::Save& save);
  void handle(int client, const channel::KeepFrozen& keep);
  void handle(int client, const channel::Owners& owners);
  void handle(int client, const channel::Recall& recall);
  void handle(int client, const channel::Close& close);
  Series& find_series(const channel::Home& home);
  std::optional<channel::Committed> describe_committed(const Series& series) const;
  void end_save(const SaveSnapshot& save, const SaveResult& result);
  void lend_slots(Series& series);
  void tidy(const std::string& id);

  Mover& mover_;
  Callbacks callbacks_;
  Watcher watcher_;
  int series_made_ = 0;
  Attempt attempt_;
  std::map<std::string, std::unique_ptr<Series>> series_;
  std::map<int, std::unique_ptr<Client>> clients_;
  channel::Owners owners_;
  std::map<std::int64_t, std::stop_source> saves_;  // by ticket
  std::shared_ptr<const Fence> fence_ = std::make_shared<Fence>();
  std::shared_ptr<FrozenChecks> checks_ = std::make_shared<FrozenChecks>();
};

}  // namespace dtrain::runtime
