#include "runtime/snapshot/slot_table.h"

#include <algorithm>
#include <limits>

namespace dtrain::runtime {
namespace {

constexpr int kSlotsPerRank = 2;
constexpr std::int64_t kAnyLater = std::numeric_limits<std::int64_t>::max();

}  // namespace

void SlotTable::remove_client(int client) {
  clients_.erase(client);
  for (auto& [id, slot] : slots_) {
    if (slot.client == client) slot.client.reset();
  }
}

std::vector<SlotTable::Loan> SlotTable::lend() {
  std::vector<Loan> loans;
  for (const auto& [client, rank] : clients_) {
    auto in_use = std::ranges::count_if(slots_, [&](const auto& entry) {
      const Slot& slot = entry.second;
      return slot.client == client || (slot.snapshot != 0 && slot.rank == rank);
    });
    for (; in_use < kSlotsPerRank + (held_.empty() ? 0 : 1); ++in_use) {
      // One that the same rank has used before already has memory of the right size.
      const auto used = std::ranges::find_if(slots_, [&](const auto& entry) {
        return entry.second.is_free() && entry.second.rank == rank;
      });
      const int slot = used != slots_.end() ? used->first : next_slot_++;
      slots_[slot] = {rank, client};
      loans.push_back({client, slot});
    }
  }
  return loans;
}

bool SlotTable::fill(int client, int slot, std::int64_t snapshot) {
  const auto found = slots_.find(slot);
  if (found == slots_.end() || found->second.client != client || snapshot <= committed_)
    return false;
  found->second = {.rank = found->second.rank, .snapshot = snapshot};
  return true;
}

std::map<int, int> SlotTable::slots_of(std::int64_t snapshot) const {
  std::map<int, int> by_rank;
  for (const auto& [id, slot] : slots_) {
    if (snapshot != 0 && slot.snapshot == snapshot) by_rank[slot.rank] = id;
  }
  return by_rank;
}

void SlotTable::commit(std::int64_t snapshot) {
  committed_ = snapshot;
  free_unless(committed_, kAnyLater);
}

bool SlotTable::has_pending() const {
  return std::ranges::any_of(
      slots_, [this](const auto& entry) { return entry.second.snapshot > committed_; });
}

void SlotTable::release(std::int64_t snapshot) {
  if (snapshot != committed_) return;
  committed_ = 0;
  free_if_unused(snapshot);
}

void SlotTable::end_reading(std::int64_t snapshot) {
  being_read_.extract(snapshot);
  free_if_unused(snapshot);
}

void SlotTable::let_go(std::int64_t snapshot) {
  if (held_.erase(snapshot) > 0) free_if_unused(snapshot);
}

void SlotTable::free_if_unused(std::int64_t snapshot) {
  if (snapshot == committed_ || being_read_.contains(snapshot) || held_.contains(snapshot)) return;
  for (auto& [id, slot] : slots_) {
    if (slot.snapshot == snapshot) slot.snapshot = 0;
  }
}

std::vector<int> SlotTable::take_free_slots() {
  std::vector<int> taken;
  std::erase_if(slots_, [&](const auto& entry) {
    if (entry.second.is_free()) taken.push_back(entry.first);
    return entry.second.is_free();
  });
  return taken;
}

void SlotTable::free_unless(std::int64_t first_kept, std::int64_t last_kept) {
  for (auto& [id, slot] : slots_) {
    const bool is_kept = slot.snapshot >= first_kept && slot.snapshot <= last_kept;
    if (!is_kept && !being_read_.contains(slot.snapshot) && !held_.contains(slot.snapshot))
      slot.snapshot = 0;
  }
}

}  // namespace dtrain::runtime
