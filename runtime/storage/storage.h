#pragma once

#include <functional>
#include <optional>

#include "runtime/snapshot/share.h"
#include "runtime/storage/client.h"
#include "runtime/storage/tree.h"

namespace dtrain::runtime {

/// A group's snapshots and checkpoints. Each rank copies its own share into memory that its agent
/// holds, and reads back only its own bytes. Without an agent, the same work is done in the rank.
///
/// The constructor, `holds_state` and `restore` are collectives.
class CheckpointStorage {
 public:
  /// Rank 0's `home` counts. If its folder is empty, nothing is stored or found.
  /// `ranks` must outlive it.
  CheckpointStorage(Tree& ranks, const ListeningAddress& address, const SnapshotClient::Home& home,
                    const std::string& config);
  ~CheckpointStorage();
  CheckpointStorage(const CheckpointStorage&) = delete;
  CheckpointStorage& operator=(const CheckpointStorage&) = delete;

  bool is_enabled() const { return client_.has_value(); }
  bool has_agent() const { return has_agent_; }
  const Peers& peers() const { return peers_; }

  /// Whether `restore` would find something, or refuse because it cannot.
  bool holds_state();

  /// `name` is what a message calls the state.
  using Load = std::function<void(CheckpointReader reader, const std::string& name)>;
  struct Restored {
    CheckpointInfo info;
    bool is_saved = true;  ///< It is on the disk, or on its way there.
  };

  /// Gives `load` the latest state, and an earlier one if any rank finds that damaged. If `load`
  /// throws InputError on any rank, or the checkpoints cannot be read, all throw it and no file has
  /// changed.
  std::optional<Restored> restore(const Load& load);

  /// Whether a snapshot could be taken without waiting, into memory that outlives this rank.
  bool can_snapshot();

  /// Whether a save would have to wait for an earlier one, or for a slot.
  bool is_busy();

  /// For taking snapshots. It must be enabled.
  SnapshotClient& client() { return client_.value(); }

  /// The ranks have found that a snapshot which was meant for the disk is of no use.
  void note_not_taken();
  /// Asks for the last snapshot to be saved, or saved again. Without an agent, all ranks must.
  void save_last_snapshot();
  bool has_lost_last_save() const { return client_ && client_->has_lost_last_save(); }

  /// Waits for the saves that are under way. Returns the step of the latest checkpoint that is
  /// known to be on the disk, or 0.
  std::int64_t wait_for_disk();

  /// The rank may be failing, so the destructor is to leave the memory and any save to the agent.
  void leave_to_agent() { is_left_ = true; }

 private:
  struct Offer;

  bool holds_on_rank_0(bool condition) const;
  bool can_restore_from_memory() const;
  Restored restore_from_memory(const Load& load);
  std::optional<Restored> restore_from_copies(const Load& load);
  bool bring_home(bool all_have_offer) const;
  std::optional<Restored> restore_from_disk(const Load& load);
  std::unique_ptr<CheckpointFiles> files_of(const Offer& offer) const;
  void refuse_if_any_are_missing(const std::vector<std::string>& complaints) const;
  std::optional<std::string> load_together(const std::function<void()>& load) const;

  Tree& ranks_;
  std::unique_ptr<Channel> channel_;
  bool has_agent_ = false;
  Peers peers_;
  std::optional<SnapshotClient> client_;
  SnapshotClient::Home home_;
  std::int64_t restored_from_disk_ = 0;
  bool is_left_ = false;
};

}  // namespace dtrain::runtime
