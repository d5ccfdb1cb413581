#pragma once

#include <span>

#include "runtime/snapshot/live.h"
#include "runtime/snapshot/slot.h"
#include "runtime/storage/channel.h"

namespace dtrain::runtime {

/// A rank's dealings with its node's SnapshotStore, for one checkpoint folder. The calls that wait
/// throw ConnectionError if the agent has gone.
///
/// Rank 0 opens first, and passes its `Home` to the other ranks. All of them then take the same
/// snapshots in the same order.
class SnapshotClient {
 public:
  using Home = channel::Home;

  /// `channel` must outlive it.
  /// `ranks_here` share the node's memory.
  SnapshotClient(Channel& channel, int ranks_here) : channel_(channel), room_(ranks_here) {}
  ~SnapshotClient() = default;
  SnapshotClient(const SnapshotClient&) = delete;
  SnapshotClient& operator=(const SnapshotClient&) = delete;

  const channel::Opened& open(const Home& home, const channel::Place& place);
  const channel::Opened& opened() const { return opened_; }

  int rank() const { return rank_; }
  bool has_free_slot();
  bool is_saving() const { return !saves_.empty(); }
  /// Whether it has the memory to take one snapshot like the last while it keeps another.
  bool has_two_slots() const;

  /// Waits for a free slot, and returns the memory for each of the pieces. The snapshot also has
  /// the `frozen` files, which are read only if the store lacks them. Throws NoRoom.
  std::vector<std::span<char>> begin(const std::vector<Piece>& pieces,
                                     const std::vector<LiveFile>& frozen,
                                     const std::function<void()>& before_moving);

  /// All the memory of the slot that `begin` has returned parts of.
  std::span<char> slot_memory() const;

  /// Hands over what has been copied since `begin`. Call it only if all ranks hand over theirs.
  void submit(const CheckpointInfo& info, bool is_for_disk, bool is_transient);
  /// In place of both, has the store read these files. Returns when that save has ended.
  void save_live(const CheckpointInfo& info, std::vector<LiveFile> files);

  /// Asks for the last snapshot to be saved, if there is one.
  void save_last();

  /// Returns once every save that was asked for has succeeded or failed.
  void wait_for_saves();
  /// Of the latest save that succeeded; 0 if none has.
  std::int64_t saved_step() const { return saved_step_; }

  bool has_lost_last_save() const { return has_lost_last_save_; }
  void note_lost_save() { has_lost_last_save_ = true; }

  /// Lets the store free the memory, as soon as its content is on the disk.
  void close();

 private:
  template <class Answer>
  Answer ask(const channel::Request& request);
  void handle(const channel::Reply& reply);
  void wait_for_message();
  void keep_frozen(const std::vector<LiveFile>& files, std::uint64_t more_bytes);
  void send_snapshot(channel::SlotFilled filled);

  Channel& channel_;
  int rank_ = 0;
  Room room_;
  std::optional<std::vector<std::string>> frozen_;  // the ids that the store holds, all filled
  channel::Opened opened_;
  std::int64_t last_number_ = 0;
  std::map<int, std::unique_ptr<Slot>> slots_;
  std::vector<int> free_slots_;
  int filled_slot_ = 0;
  std::map<std::int64_t, std::int64_t> saves_;  // from a snapshot's number to its step
  std::int64_t saved_step_ = 0;
  bool has_lost_last_save_ = false;
  std::optional<std::pair<std::int64_t, std::int64_t>> last_snapshot_;  // its number and step
  // The pieces are nearly always those of the last time.
  std::vector<Piece> pieces_;
  RankFileLayout layout_;
};

}  // namespace dtrain::runtime
