#include "runtime/snapshot/client.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include <nlohmann/json.hpp>

#include "runtime/wire.h"

namespace dtrain::runtime {

SnapshotClient::Home SnapshotClient::open_as_home(Home home, const Place& place,
                                                  const Json& listen) {
  Json request{{"lock", encode_path(home.lock)}, {"launch", home.launch}};
  if (!listen.is_null()) request["listen"] = listen;
  const Json reply = exchange_opening(request, home, place);
  home.series = reply.at("series");
  last_number_ = home.first_number = reply.at("first_number");
  if (reply.contains("server")) home.server = ServerEndpoint::from_json(reply["server"]);
  return home;
}

void SnapshotClient::open(const Home& home, const Place& place) {
  exchange_opening({{"series", home.series}, {"server", home.server.to_json()}}, home, place);
  last_number_ = home.first_number;
}

Json SnapshotClient::exchange_opening(Json request, const Home& home, const Place& place) {
  rank_ = place.rank;
  request.update({{"type", "open"},
                  {"folder", encode_path(home.folder)},
                  {"metrics", encode_path(home.metrics)},
                  {"keep", home.keep.latest},
                  {"keep_every", home.keep.every},
                  {"rank", place.rank},
                  {"world_size", place.world_size},
                  {"ranks_here", place.ranks_here},
                  {"config", place.config}});
  channel_.send(request);
  Json reply = *channel_.receive(/*waits=*/true);
  for (; reply.at("type") != "opened"; reply = *channel_.receive(/*waits=*/true)) handle(reply);
  if (reply.contains("error")) throw std::runtime_error(reply.value("error", ""));

  if (reply.contains("known")) known_ = {reply["known"].at("step"), reply["known"].at("host")};
  if (reply.contains("recovery"))
    recovery_ = wire::decode<RecoveryOffer>(decode_path(reply["recovery"]).native());
  if (!reply.contains("committed")) return reply;
  const Json& found = reply["committed"];
  committed_ = {found.at("number"),
                {.step = found.at("step"),
                 .world_size = found.at("world_size"),
                 .step_seconds = found.at("step_seconds"),
                 .config = found.at("config")}};
  for (const auto& [id, path] : found.at("files").items())
    committed_->files[id] = path.get<std::string>();
  committed_->is_saved = found.at("saved") == true || found.at("saving") == true;
  last_snapshot_ = {committed_->number, committed_->info.step};
  if (found["saved"] == true) saved_step_ = committed_->info.step;
  if (found["saving"] == true) saves_[committed_->number] = committed_->info.step;
  return reply;
}

void SnapshotClient::handle(const Json& message) {
  if (message.at("type") == "slot") {
    const int slot = free_slots_.emplace_back(message.at("slot"));
    if (!slots_.contains(slot))
      slots_[slot] = std::make_unique<Slot>(message.at("path").get<std::string>());
  } else if (message.at("type") == "saved") {
    const auto save = saves_.extract(message.at("number").get<std::int64_t>());
    if (!save) return;
    has_lost_last_save_ = message.at("saved") != true;
    if (!has_lost_last_save_) saved_step_ = save.mapped();
  }
}

void SnapshotClient::wait_for_message() {
  if (const std::optional<Json> message = channel_.receive(/*waits=*/true)) handle(*message);
}

bool SnapshotClient::has_free_slot() {
  try {
    while (const std::optional<Json> message = channel_.receive(/*waits=*/false)) handle(*message);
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

Json SnapshotClient::ask_for_frozen(const std::vector<std::string>& ids) {
  channel_.send({{"type", "frozen"}, {"ids", ids}});
  while (true) {
    const std::optional<Json> message = channel_.receive(/*waits=*/true);
    if (message && message->at("type") == "frozen") return message->at("files");
    if (message) handle(*message);
  }
}

/// It fills none unless `more_bytes` would fit too.
void SnapshotClient::keep_frozen(const std::vector<LiveFile>& files, std::uint64_t more_bytes) {
  constexpr std::uint64_t kBytesThatStayInTheCache = 1 << 20;
  std::vector<std::string> ids;
  std::ranges::transform(files, std::back_inserter(ids), &LiveFile::id);
  if (frozen_ == ids) return;
  frozen_.reset();
  const Json places = ask_for_frozen(ids);
  const auto is_missing = [&](std::size_t at) { return places.at(at).at("filled") != true; };
  for (std::size_t at = 0; at < files.size(); ++at)
    more_bytes += is_missing(at) ? files[at].bytes : 0;
  try {
    room_.require(more_bytes);
    for (std::size_t at = 0; at < files.size(); ++at) {
      if (!is_missing(at)) continue;
      const UniqueFd memory = open_file(places[at].at("path").get<std::string>(), O_RDWR);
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
    ask_for_frozen({});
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
  send_snapshot({{"transient", is_transient}}, info, is_for_disk);
}

void SnapshotClient::save_live(const CheckpointInfo& info, std::vector<LiveFile> files) {
  while (!has_free_slot()) wait_for_message();
  filled_slot_ = free_slots_.back();
  LiveServer server(std::move(files));
  send_snapshot({{"transient", true}, {"live", server.name()}}, info, /*is_for_disk=*/true);
  last_snapshot_.reset();
  while (is_saving()) {
    server.serve();
    if (const std::optional<Json> message = channel_.receive(/*waits=*/false)) handle(*message);
  }
}

void SnapshotClient::send_snapshot(Json message, const CheckpointInfo& info, bool is_for_disk) {
  message.update({{"type", "snapshot"},
                  {"slot", filled_slot_},
                  {"number", ++last_number_},
                  {"step", info.step},
                  {"step_seconds", info.step_seconds},
                  {"save", is_for_disk}});
  if (const auto& score = info.score) {
    message["score"] = {{"name", score->name},
                        {"value", score->value},
                        {"lower_is_better", score->lower_is_better}};
  }
  std::erase(free_slots_, filled_slot_);
  if (is_for_disk) saves_[last_number_] = info.step;
  last_snapshot_ = {last_number_, info.step};
  channel_.send(message);
}

void SnapshotClient::save_last() {
  if (!last_snapshot_ || !saves_.insert(*last_snapshot_).second) return;
  channel_.send({{"type", "save"}, {"number", last_snapshot_->first}});
}

void SnapshotClient::wait_for_saves() {
  while (!saves_.empty()) wait_for_message();
}

void SnapshotClient::close() { channel_.send({{"type", "close"}}); }

}  // namespace dtrain::runtime
