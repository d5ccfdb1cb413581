#include "runtime/snapshot/client.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include <nlohmann/json.hpp>

#include "runtime/wire.h"

namespace dtrain::runtime {

/// A slot stays mapped between snapshots, since faulting its pages in costs more than filling them.
struct SnapshotClient::Slot {
  explicit Slot(fs::path file) : path(std::move(file)) {}
  ~Slot() { unmap(); }
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;

  void unmap() {
    if (!memory.empty()) ::munmap(memory.data(), memory.size());
    memory = {};
  }

  void make_room_for(std::uint64_t bytes) {
    constexpr const char* kFailure = "cannot get memory for a snapshot";
    if (bytes <= memory.size()) return;
    unmap();
    if (!may_grow_file_to(bytes)) throw std::system_error(EFBIG, std::generic_category(), kFailure);
    const UniqueFd file = open_file(path, O_RDWR);
    // Allocating now turns a shortage into an error, where a page fault would give SIGBUS.
    while (::fallocate(file.get(), 0, 0, static_cast<off_t>(bytes)) != 0) {
      if (errno != EINTR) throw_errno(kFailure);
    }
    void* const mapped =
        ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.get(), 0);
    if (mapped == MAP_FAILED) throw_errno(kFailure);
    ::madvise(mapped, bytes, MADV_DONTDUMP);
    ::madvise(mapped, bytes, MADV_DONTFORK);  // a data loader forks, and has no use for it
    memory = {static_cast<char*>(mapped), bytes};
  }

  fs::path path;
  std::span<char> memory;
};

SnapshotClient::SnapshotClient(Channel& channel) : channel_(channel) {}

SnapshotClient::~SnapshotClient() = default;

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
  request.update({{"type", "open"},
                  {"folder", encode_path(home.folder)},
                  {"metrics", encode_path(home.metrics)},
                  {"keep", home.keep},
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
  for (const Json& file : found.at("files"))
    committed_->files[file.at("rank")] = file.at("path").get<std::string>();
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

std::vector<std::span<char>> SnapshotClient::begin(const std::vector<Piece>& pieces) {
  while (!has_free_slot()) wait_for_message();
  if (pieces != pieces_ || layout_.header.empty()) {
    layout_ = lay_out(pieces);
    pieces_ = pieces;
  }
  filled_slot_ = free_slots_.back();
  Slot& slot = *slots_.at(filled_slot_);
  slot.make_room_for(layout_.bytes);
  std::ranges::copy(layout_.header, slot.memory.begin());
  std::vector<std::span<char>> places;
  places.reserve(pieces.size());
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    places.push_back(
        slot.memory.subspan(layout_.positions[i], count_bytes(pieces[i].type, pieces[i].region)));
  }
  return places;
}

std::span<char> SnapshotClient::slot_memory() const { return slots_.at(filled_slot_)->memory; }

void SnapshotClient::submit(const CheckpointInfo& info, bool is_for_disk) {
  Json message{{"type", "snapshot"},
               {"slot", filled_slot_},
               {"number", ++last_number_},
               {"step", info.step},
               {"step_seconds", info.step_seconds},
               {"save", is_for_disk}};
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

void SnapshotClient::report_missed(std::int64_t step, const std::string& warning) {
  channel_.send({{"type", "missed"}, {"step", step}, {"warning", warning}});
}

void SnapshotClient::wait_for_saves() {
  while (!saves_.empty()) wait_for_message();
}

void SnapshotClient::close() { channel_.send({{"type", "close"}}); }

}  // namespace dtrain::runtime
