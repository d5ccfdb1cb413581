#include "runtime/storage/client.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

namespace dtrain::runtime {

template <class Answer>
Answer SnapshotClient::ask(const channel::Request& request) {
  channel_.send(request);
  while (true) {
    std::optional<channel::Reply> reply = channel_.receive(/*waits=*/true);
    if (reply && std::holds_alternative<Answer>(*reply)) return std::get<Answer>(std::move(*reply));
    if (reply) handle(*reply);
  }
}

const channel::Opened& SnapshotClient::open(const Home& home, const channel::Place& place) {
  rank_ = place.rank;
  opened_ = ask<channel::Opened>(channel::Open{home, place});
  if (!opened_.error.empty()) throw std::runtime_error(opened_.error);
  last_number_ = opened_.home.first_number;
  if (const auto& committed = opened_.committed) {
    last_snapshot_ = {committed->number, committed->info.step};
    if (committed->is_saved) saved_step_ = committed->info.step;
    if (committed->is_being_saved) saves_[committed->number] = committed->info.step;
  }
  return opened_;
}

void SnapshotClient::handle(const channel::Reply& reply) {
  if (const auto* const lent = std::get_if<channel::SlotLent>(&reply)) {
    free_slots_.push_back(lent->slot);
    if (!slots_.contains(lent->slot)) slots_[lent->slot] = std::make_unique<Slot>(lent->path);
  } else if (const auto* const saved = std::get_if<channel::Saved>(&reply)) {
    const auto save = saves_.extract(saved->number);
    if (!save) return;
    has_lost_last_save_ = !saved->is_saved;
    if (saved->is_saved) saved_step_ = save.mapped();
  }
}

void SnapshotClient::wait_for_message() {
  if (const auto message = channel_.receive(/*waits=*/true)) handle(*message);
}

bool SnapshotClient::has_free_slot() {
  try {
    while (const auto message = channel_.receive(/*waits=*/false)) handle(*message);
  } catch (const ConnectionError&) {
    return false;
  }
  return !free_slots_.empty();
}

bool SnapshotClient::has_two_slots() const {
  return frozen_ && std::ranges::count_if(slots_, [this](const auto& slot) {
                      return slot.second->capacity() >= layout_.bytes;
                    }) >= 2;
}

/// It fills none unless `more_bytes` would fit too.
void SnapshotClient::keep_frozen(const std::vector<LiveFile>& files, std::uint64_t more_bytes) {
  constexpr std::uint64_t kBytesThatStayInTheCache = 1 << 20;
  std::vector<std::string> ids;
  std::ranges::transform(files, std::back_inserter(ids), &LiveFile::id);
  if (frozen_ == ids) return;
  frozen_.reset();
  const auto places = ask<channel::FrozenFiles>(channel::KeepFrozen{ids});
  const auto is_missing = [&](std::size_t at) { return !places.at(at).is_filled; };
  for (std::size_t at = 0; at < files.size(); ++at)
    more_bytes += is_missing(at) ? files[at].bytes : 0;
  try {
    room_.require(more_bytes);
    for (std::size_t at = 0; at < files.size(); ++at) {
      if (!is_missing(at)) continue;
      const UniqueFd memory = open_file(places[at].path, O_RDWR);
      room_.grow(memory.get(), files[at].bytes);
      ::lseek(memory.get(), 0, SEEK_SET);
      std::string block;
      for (std::uint64_t done = 0; done < files[at].bytes; done += block.size()) {
        block.resize(std::min(files[at].bytes - done, kBytesThatStayInTheCache));
        files[at].read(done, block);
        if (const auto error = write_all(memory.get(), block)) throw NoRoom(error.message());
      }
    }
  } catch (const NoRoom&) {
    ask<channel::FrozenFiles>(channel::KeepFrozen{});
    throw;
  }
  frozen_ = ids;
}

std::vector<std::span<char>> SnapshotClient::begin(const std::vector<Piece>& pieces,
                                                   const std::vector<LiveFile>& frozen,
                                                   const std::function<void()>& before_moving) {
  while (!has_free_slot()) wait_for_message();
  if (pieces != pieces_ || layout_.header.empty()) {
    layout_ = lay_out(pieces);
    pieces_ = pieces;
  }
  filled_slot_ =
      std::ranges::max(free_slots_, {}, [this](int one) { return slots_.at(one)->capacity(); });
  Slot& slot = *slots_.at(filled_slot_);
  keep_frozen(frozen, layout_.bytes - std::min(layout_.bytes, slot.capacity()));
  slot.make_room_for(layout_.bytes, room_, before_moving);
  std::ranges::copy(layout_.header, slot.memory().begin());
  std::vector<std::span<char>> places;
  places.reserve(pieces.size());
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    places.push_back(
        slot.memory().subspan(layout_.positions[i], count_bytes(pieces[i].type, pieces[i].region)));
  }
  return places;
}

std::span<char> SnapshotClient::slot_memory() const { return slots_.at(filled_slot_)->memory(); }

void SnapshotClient::submit(const CheckpointInfo& info, bool is_for_disk, bool is_transient) {
  send_snapshot({info, is_for_disk, is_transient});
}

void SnapshotClient::save_live(const CheckpointInfo& info, std::vector<LiveFile> files) {
  while (!has_free_slot()) wait_for_message();
  filled_slot_ = free_slots_.back();
  LiveServer server(std::move(files));
  send_snapshot({info, /*is_for_disk=*/true, /*is_transient=*/true, server.name()});
  last_snapshot_.reset();
  while (is_saving()) {
    server.serve();
    if (const auto message = channel_.receive(/*waits=*/false)) handle(*message);
  }
}

void SnapshotClient::send_snapshot(channel::SlotFilled filled) {
  CheckpointInfo& info = filled.info;
  info.config.clear();
  if (info.score && !std::isfinite(info.score->value)) info.score.reset();
  filled.slot = filled_slot_;
  filled.number = ++last_number_;
  std::erase(free_slots_, filled_slot_);
  if (filled.is_for_disk) saves_[last_number_] = info.step;
  last_snapshot_ = {last_number_, info.step};
  channel_.send(filled);
}

void SnapshotClient::save_last() {
  if (!last_snapshot_ || !saves_.insert(*last_snapshot_).second) return;
  channel_.send(channel::Save{last_snapshot_->first});
}

void SnapshotClient::wait_for_saves() {
  while (!saves_.empty()) wait_for_message();
}

void SnapshotClient::close() { channel_.send(channel::Close{}); }

}  // namespace dtrain::runtime
