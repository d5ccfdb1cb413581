#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

namespace dtrain::runtime {

/// Who may use which of a node's slots for one series of snapshots. It does no I/O.
///
/// A slot is free, lent to a client to be filled, or holds one rank's part of a snapshot. It stays
/// so while that snapshot is pending, is the committed one, or is being saved. A rank has two
/// slots, so it can fill one while the other is committed, and a third while a snapshot is held.
class SlotTable {
 public:
  struct Loan {
    int client = 0;
    int slot = 0;
  };

  void add_client(int client, int rank) { clients_[client] = rank; }
  void remove_client(int client);
  bool has_clients() const { return !clients_.empty(); }

  /// Lends every client what it is owed. Slots that were not seen before have yet to be made.
  std::vector<Loan> lend();

  /// Returns false if the client was not lent that slot.
  bool fill(int client, int slot, std::int64_t snapshot);
  /// By rank.
  std::map<int, int> slots_of(std::int64_t snapshot) const;

  void commit(std::int64_t snapshot);
  /// 0 if there is none.
  std::int64_t committed() const { return committed_; }
  bool has_pending() const;

  /// Frees every snapshot that was not committed.
  void drop_pending() { free_unless(committed_, committed_); }
  /// Frees that one alone, if it is the committed one.
  void release(std::int64_t snapshot);

  /// A snapshot that is being read stays, even after a later one is committed.
  void begin_reading(std::int64_t snapshot) { being_read_.insert(snapshot); }
  void end_reading(std::int64_t snapshot);

  /// So does one that is held, for the sake of its copy on another node.
  void hold(std::int64_t snapshot) { held_.insert(snapshot); }
  void let_go(std::int64_t snapshot);

  /// Forgets the free slots, whose memory can then go.
  std::vector<int> take_free_slots();

 private:
  struct Slot {
    int rank = 0;
    std::optional<int> client;
    std::int64_t snapshot = 0;

    bool is_free() const { return !client && snapshot == 0; }
  };

  void free_if_unused(std::int64_t snapshot);
  void free_unless(std::int64_t first_kept, std::int64_t last_kept);

  std::map<int, int> clients_;  // and their ranks
  std::map<int, Slot> slots_;
  int next_slot_ = 0;
  std::int64_t committed_ = 0;
  std::multiset<std::int64_t> being_read_;
  std::set<std::int64_t> held_;
};

}  // namespace dtrain::runtime
