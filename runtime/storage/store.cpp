#include "runtime/storage/store.h"

#include "dtrain/text.h"
#include "runtime/checkpoint/lock.h"
#include "runtime/snapshot/live.h"

namespace dtrain::runtime {
namespace {

// Each Checkpointer numbers its snapshots from a multiple of this, which the home deals out.
constexpr std::int64_t kNumbersPerClient = std::int64_t{1} << 32;

}  // namespace

struct SnapshotStore::Series {
  struct Snapshot {
    CheckpointInfo info;
    Retention keep;
    int attempt = 0;
    bool is_saved = false;
    std::chrono::steady_clock::time_point taken_at;
    bool is_transient = false;
    std::map<int, MemoryFiles> files;  // by rank
    std::map<int, std::string> live;   // the server of each rank that had no memory for files
  };

  /// What a rank's next snapshot is to share with earlier ones. A restart finds it here.
  struct Frozen {
    MemoryFiles files;
    std::set<std::string> filled;
  };

  std::string id;
  fs::path folder;
  SaveRoute route;
  std::int64_t last_first_number = 0;
  std::optional<HeldLock> held_lock;  // at the home
  fs::path lock;
  std::string launch;

  SlotTable table;
  std::map<int, std::shared_ptr<MemoryFile>> slots;
  std::map<int, Frozen> frozen;  // by rank
  std::map<std::int64_t, Snapshot> snapshots;
  std::multiset<std::int64_t> being_saved;
  bool is_closed = false;  // its ranks are done with it, and did not merely die
};

struct SnapshotStore::Client {
  std::string series;
  int rank = 0;
  int ranks_here = 1;
  Series::Snapshot pattern;
};

SnapshotStore::SnapshotStore(Mover& mover, Callbacks callbacks, Watcher watcher)
    : mover_(mover), callbacks_(std::move(callbacks)), watcher_(std::move(watcher)) {}

SnapshotStore::~SnapshotStore() { abandon_saves(); }

void SnapshotStore::abandon_saves() {
  for (auto& save : saves_) save.second.request_stop();
}

void SnapshotStore::begin_attempt(Attempt attempt) {
  attempt_ = std::move(attempt);
  while (!clients_.empty()) on_client_gone(clients_.begin()->first);
  if (!attempt_.keeps_snapshots) series_.clear();
  for (auto& [id, series] : series_) {
    series->table.drop_pending();
    series->snapshots.erase(series->snapshots.upper_bound(series->table.committed()),
                            series->snapshots.end());
  }
}

void SnapshotStore::on_request(int client, const channel::Request& request) {
  std::visit(
      [&](const auto& one) {
        if constexpr (requires { handle(client, one); }) handle(client, one);
      },
      request);
}

void SnapshotStore::handle(int /*client*/, const channel::Owners& owners) {
  for (const auto& [folder, owner] : owners) owners_[folder] = owner;
}

void SnapshotStore::handle(int client, const channel::Recall& /*recall*/) {
  callbacks_.send(client, owners_);
}

void SnapshotStore::handle(int client, const channel::Close& /*close*/) {
  series_.at(clients_.at(client)->series)->is_closed = true;
  on_client_gone(client);
}

void SnapshotStore::on_client_gone(int client) {
  const auto entry = clients_.extract(client);
  if (!entry) return;
  series_.at(entry.mapped()->series)->table.remove_client(client);
  tidy(entry.mapped()->series);
}

SnapshotStore::Series& SnapshotStore::find_series(const channel::Home& home) {
  const fs::path& folder = home.folder;
  std::string id = home.series;
  const bool is_home = id.empty();
  for (const auto& [known_id, series] : series_) {
    if (is_home && series->route.is_home && series->folder == folder) id = known_id;
  }
  if (id.empty())
    id = strf("{}-{}.{}", key_of_folder(folder, attempt_.run_dir), attempt_.id, ++series_made_);
  auto& series = series_[id];
  if (!series) series = std::make_unique<Series>(id, folder, SaveRoute{is_home});
  return *series;
}

void SnapshotStore::handle(int client, const channel::Open& open) {
  on_client_gone(client);
  const auto& [home, place] = open;
  Series& series = find_series(home);
  series.route.home = home.server;
  series.is_closed = false;
  series.table.add_client(client, place.rank);
  clients_[client] = std::make_unique<Client>(
      series.id, place.rank, place.ranks_here,
      Series::Snapshot{
          {.world_size = place.world_size, .config = place.config}, home.keep, attempt_.number});

  channel::Opened reply{home, describe_committed(series)};
  reply.home.series = series.id;
  if (const auto known = attempt_.known.find(within_run(series.folder, attempt_.run_dir));
      known != attempt_.known.end())
    reply.known = known->second;
  if (watcher_.on_open)
    reply.recovery = watcher_.on_open(SnapshotId{series.id}.folder(), home, series.route.is_home);
  try {
    if (place.rank == 0 && !home.lock.empty()) {
      if (home.lock != series.lock) series.held_lock.emplace(home.lock);
      std::tie(series.lock, series.launch) = std::pair(home.lock, home.launch);
    }
    if (place.rank == 0) reply.home.first_number = series.last_first_number += kNumbersPerClient;
    if (place.rank == 0 && place.ranks_here < place.world_size) {
      mover_.serve(series.route, place.address, series.folder);
      reply.home.server = series.route.home;
    }
    lend_slots(series);
  } catch (const std::system_error& error) {
    reply.error = error.what();
  }
  callbacks_.send(client, reply);
}

std::optional<channel::Committed> SnapshotStore::describe_committed(const Series& series) const {
  const std::int64_t number = series.table.committed();
  if (number == 0) return std::nullopt;
  const Series::Snapshot& snapshot = series.snapshots.at(number);
  // Snapshots are for restarts. A program that restores again means its last checkpoint.
  if (snapshot.attempt == attempt_.number || !snapshot.live.empty()) return std::nullopt;
  channel::Committed committed{
      number, snapshot.info, {}, snapshot.is_saved, series.being_saved.contains(number)};
  committed.info.score.reset();
  for (const auto& [rank, of_rank] : snapshot.files) {
    for (const auto& [id, memory] : of_rank) committed.files[id] = memory->path();
  }
  return committed;
}

void SnapshotStore::handle(int client, const channel::KeepFrozen& keep) {
  const Client& sender = *clients_.at(client);
  Series::Frozen& frozen = series_.at(sender.series)->frozen[sender.rank];
  Series::Frozen earlier = std::exchange(frozen, {});
  channel::FrozenFiles files;
  for (const std::string& id : keep.ids) {
    auto& memory = frozen.files[id] = earlier.files[id];
    if (!memory) memory = std::make_shared<MemoryFile>(strf("{}-frozen", kSlotFileName), "");
    if (earlier.filled.contains(id)) frozen.filled.insert(id);
    files.push_back({memory->path(), frozen.filled.contains(id)});
  }
  earlier = {};  // The rank is about to look at how much memory is left.
  callbacks_.send(client, files);
}

void SnapshotStore::handle(int client, const channel::SlotFilled& filled) {
  const auto& [info, is_for_disk, is_transient, live_server, slot, number] = filled;
  const Client& sender = *clients_.at(client);
  Series& series = *series_.at(sender.series);
  Series::Snapshot snapshot = sender.pattern;
  snapshot.info.step = info.step;
  snapshot.info.step_seconds = info.step_seconds;
  snapshot.info.score = info.score;
  snapshot.taken_at = std::chrono::steady_clock::now();
  if (!series.table.fill(client, slot, number))
    throw std::invalid_argument("a snapshot in a slot that was not lent");

  // The ranks' clocks differ, and it is the first rank's that a checkpoint records.
  const std::map<int, int> slots = series.table.slots_of(number);
  snapshot.is_transient = is_transient;
  Series::Snapshot& whole = series.snapshots.try_emplace(number, snapshot).first->second;
  if (slots.begin()->second == slot) whole.info = snapshot.info;
  if (!live_server.empty()) {
    whole.live[sender.rank] = live_server;
  } else {
    Series::Frozen& frozen = series.frozen[sender.rank];
    for (const auto& file : frozen.files) frozen.filled.insert(file.first);
    (whole.files[sender.rank] = frozen.files)[FileName{sender.rank}.id()] = series.slots.at(slot);
  }
  if (std::ssize(slots) < sender.ranks_here) return;
  callbacks_.report(SnapshotReady{attempt_.number,
                                  {series.id, number},
                                  snapshot.info.step,
                                  sender.ranks_here,
                                  snapshot.info.world_size,
                                  is_for_disk,
                                  snapshot.is_transient});
}

void SnapshotStore::handle(int client, const channel::Save& save) {
  const std::int64_t number = save.number;
  const Series& series = *series_.at(clients_.at(client)->series);
  const auto snapshot = series.snapshots.find(number);
  if (snapshot != series.snapshots.end() && snapshot->second.is_saved) {
    callbacks_.send(client, channel::Saved{number, true});
  } else if (!series.being_saved.contains(number)) {
    callbacks_.report(SaveWanted{{series.id, number}});
  }
}

void SnapshotStore::execute(const CommitSnapshot& commit) {
  const auto found = series_.find(commit.id.series);
  if (found == series_.end() || !found->second->snapshots.contains(commit.id.number)) return;
  Series& series = *found->second;
  series.table.commit(commit.id.number);
  series.snapshots.erase(series.snapshots.begin(), series.snapshots.find(commit.id.number));
  lend_slots(series);
}

void SnapshotStore::execute(const SaveSnapshot& save) {
  const auto found = series_.find(save.id.series);
  if (found == series_.end() || found->second->table.committed() != save.id.number)
    return callbacks_.report(SaveEnded{save.ticket, false, "a node no longer has its snapshot"});
  Series& series = *found->second;
  const Series::Snapshot& snapshot = series.snapshots.at(save.id.number);
  SaveRequest request{save.ticket, snapshot.info, series.folder, snapshot.keep, {},
                      fence_,      series.lock,   series.launch, checks_,       attempt_.outbox};
  for (const auto& [rank, files] : snapshot.files)
    request.snapshots[rank] = std::bind_front(open_files, files, Selection::kStored);
  for (const auto& [rank, server] : snapshot.live)
    request.snapshots[rank] = std::bind_front(open_live_files, server, Selection::kStored);
  series.table.begin_reading(save.id.number);
  series.being_saved.insert(save.id.number);

  mover_.save(series.route, request, saves_[save.ticket].get_token(),
              std::bind_front(&SnapshotStore::end_save, this, save));
}

void SnapshotStore::execute(const AbandonSave& abandon) {
  if (const auto save = saves_.find(abandon.ticket); save != saves_.end())
    save->second.request_stop();
}

void SnapshotStore::end_save(const SaveSnapshot& save, const SaveResult& result) {
  saves_.erase(save.ticket);
  SaveEnded ended{save.ticket, result.is_saved, result.warning};
  if (const auto found = series_.find(save.id.series); found != series_.end()) {
    Series& series = *found->second;
    if (series.route.is_home) ended.folder = within_run(series.folder, attempt_.run_dir);
    ended.is_home = series.route.is_home;
    if (series.snapshots.contains(save.id.number)) {
      Series::Snapshot& snapshot = series.snapshots[save.id.number];
      snapshot.is_saved = snapshot.is_saved || result.is_saved;
      // One in memory that has failed stays, to be tried again.
      if ((snapshot.is_transient && result.is_saved) || !snapshot.live.empty())
        series.table.release(save.id.number);
    }
    series.being_saved.extract(save.id.number);
    series.table.end_reading(save.id.number);
    lend_slots(series);
    for (const auto& [client, state] : clients_) {
      if (state->series != series.id) continue;
      callbacks_.send(client, channel::Saved{save.id.number, result.is_saved});
    }
    tidy(save.id.series);
  }
  callbacks_.report(ended);
}

void SnapshotStore::lend_slots(Series& series) {
  for (const auto& [client, slot] : series.table.lend()) {
    auto& memory = series.slots[slot];
    if (!memory) memory = std::make_shared<MemoryFile>(kSlotFileName, "");
    callbacks_.send(client, channel::SlotLent{slot, memory->path()});
  }
}

// After a crash the memory stays, since the next attempt will need as much again.
void SnapshotStore::tidy(const std::string& id) {
  Series& series = *series_.at(id);
  if (!series.is_closed || series.table.has_clients()) return;
  for (const int slot : series.table.take_free_slots()) series.slots.erase(slot);
  const std::int64_t committed = series.table.committed();
  series.frozen.clear();
  series.held_lock.reset();
  if (series.table.has_pending() || !series.being_saved.empty() ||
      (committed != 0 && !series.snapshots.at(committed).is_saved))
    return;
  const auto closed = series_.extract(id);
  if (committed != 0 && watcher_.on_closed) watcher_.on_closed(SnapshotId{closed.key()}.folder());
}

std::vector<SnapshotId> SnapshotStore::list_committed() const {
  std::vector<SnapshotId> ids;
  ids.reserve(series_.size());
  for (const auto& [id, series] : series_) ids.push_back({id, series->table.committed()});
  std::erase_if(ids, [](const SnapshotId& id) { return id.number == 0; });
  return ids;
}

std::optional<SnapshotPart> SnapshotStore::hold(const SnapshotId& id) {
  const auto found = series_.find(id.series);
  if (found == series_.end() || found->second->table.committed() != id.number) return std::nullopt;
  Series& series = *found->second;
  const Series::Snapshot& snapshot = series.snapshots.at(id.number);
  if (snapshot.is_transient) return std::nullopt;
  SnapshotPart part{id, snapshot.attempt, snapshot.info, snapshot.files};
  part.taken_at = snapshot.taken_at;
  series.table.hold(id.number);
  lend_slots(series);
  return part;
}

void SnapshotStore::let_go(const SnapshotId& id) {
  const auto found = series_.find(id.series);
  if (found == series_.end()) return;
  found->second->table.let_go(id.number);
  lend_slots(*found->second);
}

}  // namespace dtrain::runtime
