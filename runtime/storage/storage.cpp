#include "runtime/storage/storage.h"

#include <algorithm>

#include "dtrain/error.h"
#include "dtrain/log/logger.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/ipc/wire.h"
#include "runtime/rank/environment.h"
#include "runtime/storage/in_process.h"

namespace dtrain::runtime {
namespace {

/// Without an agent, the peers are all of the job's ranks.
int ranks_on_machine(const Peers& peers) {
  const auto local = to_integer(value_of(current_environment(), "LOCAL_WORLD_SIZE"));
  return static_cast<int>(std::min<std::int64_t>(peers.count, local.value_or(peers.count)));
}

/// Rank 0's way through a folder's checkpoints, from the latest to the earliest.
class Candidates {
 public:
  explicit Candidates(const fs::path& folder) : folder_(folder) {}

  /// The next one whose manifest and sizes are in order. Throws InputError.
  std::optional<std::pair<fs::path, Manifest>> next() {
    try {
      if (!entries_) entries_ = folder_.list();
      while (tried_ < entries_->size()) {
        const fs::path& path = (*entries_)[tried_++].path;
        try {
          return std::pair(path, open_checkpoint(path));
        } catch (const DamagedCheckpoint& damage) {
          reject(damage.what());
        }
      }
      return std::nullopt;
    } catch (const std::system_error& error) {
      throw InputError(strf("the checkpoints cannot be read: {}", error.what()));
    }
  }

  /// The one that `next` gave last is damaged.
  void reject(const std::string& damage) {
    complaints_.push_back(
        strf("{} is damaged: {}", name_of_checkpoint((*entries_)[tried_ - 1].path), damage));
  }

  const std::vector<std::string>& complaints() const { return complaints_; }

  void set_damaged_aside(std::int64_t restored_step) const {
    for (std::size_t i = 0; i < complaints_.size(); ++i) {
      log_warning(complaints_[i], "; falling back to step ", restored_step);
      folder_.set_aside((*entries_)[i].path);
    }
  }

 private:
  CheckpointFolder folder_;
  std::optional<std::vector<CheckpointFolder::Entry>> entries_;
  std::size_t tried_ = 0;
  std::vector<std::string> complaints_;
};

}  // namespace

/// A checkpoint that rank 0 has found, as every rank is told of it.
struct CheckpointStorage::Offer {
  fs::path path;
  std::uint32_t identity = 0;
};

CheckpointStorage::CheckpointStorage(Tree& ranks, const ListeningAddress& address,
                                     const SnapshotClient::Home& home, const std::string& config)
    : ranks_(ranks) {
  AgentConnection agent = connect_to_agent();
  const std::vector<std::string> nodes = ranks_.all_gather(agent.node);
  const auto own = nodes.begin() + ranks_.rank();
  has_agent_ = std::ranges::count(nodes, "") == 0;
  if (has_agent_) {
    channel_ = std::move(agent.channel);
    peers_ = {static_cast<int>(std::count(nodes.begin(), own, *own)),
              static_cast<int>(std::ranges::count(nodes, *own)), *own == nodes[0]};
  } else {
    channel_ = make_in_process_channel([](const std::string& why) { log_warning(why); });
    peers_ = {ranks_.rank(), ranks_.size()};
  }
  const channel::Place place{ranks_.rank(), ranks_.size(), has_agent_ ? peers_.count : 1, config,
                             address};
  const auto open = [&](const channel::Home& known) {
    return client_.emplace(*channel_, ranks_on_machine(peers_)).open(known, place).home;
  };
  if (ranks_.rank() == 0 && !home.folder.empty()) home_ = open(home);
  home_ = wire::decode<channel::Home>(ranks_.broadcast(wire::encode(home_)));
  if (ranks_.rank() != 0 && !home_.folder.empty()) open(home_);
}

CheckpointStorage::~CheckpointStorage() {
  // An agent finishes a save by itself, so a failing rank need not wait, and leaves it the memory.
  if (!client_ || (has_agent_ && (is_left_ || std::uncaught_exceptions() > 0))) return;
  try {
    client_->wait_for_saves();
    client_->close();
  } catch (const ConnectionError&) {
    log_warning("the launcher has gone, so the last checkpoint may not be saved");
  }
}

bool CheckpointStorage::can_restore_from_memory() const {
  const auto& committed = client_->opened().committed;
  const bool fits = committed && committed->info.world_size == ranks_.size() &&
                    committed->files.contains(FileName{ranks_.rank()}.id());
  const std::string number = fits ? std::to_string(committed->number) : "";
  return std::ranges::count(ranks_.all_gather(number), number) == ranks_.size() && fits;
}

bool CheckpointStorage::holds_on_rank_0(bool condition) const {
  return !ranks_.broadcast(condition ? "yes" : "").empty();
}

bool CheckpointStorage::holds_state() {
  if (!client_) return false;
  if (can_restore_from_memory()) return true;
  bool is_on_disk = client_->opened().known || client_->opened().recovery;
  try {
    if (ranks_.rank() == 0 && !is_on_disk)
      is_on_disk = !CheckpointFolder(home_.folder).list().empty();
  } catch (const std::system_error&) {
    is_on_disk = true;  // `restore` says what is wrong
  }
  return holds_on_rank_0(is_on_disk);
}

std::optional<CheckpointStorage::Restored> CheckpointStorage::restore(const Load& load) {
  try {
    std::optional<Restored> restored;
    if (client_)
      restored = can_restore_from_memory() ? restore_from_memory(load) : restore_from_copies(load);
    if (client_ && !restored) restored = restore_from_disk(load);
    channel_->send(channel::Restored{true});
    return restored;
  } catch (const InputError&) {
    channel_->send(channel::Restored{false});
    throw;
  }
}

CheckpointStorage::Restored CheckpointStorage::restore_from_memory(const Load& load) {
  const channel::Committed& committed = *client_->opened().committed;
  Manifest manifest{.info = committed.info};
  for (const auto& [id, path] : committed.files) manifest.merge(RankFile(id, path).index());
  const std::string name = strf("the snapshot of step {}", committed.info.step);
  const auto damage = load_together(
      [&] { load({std::move(manifest), std::make_unique<LocalFiles>(committed.files)}, name); });
  if (damage) throw std::runtime_error(strf("{} is damaged: {}", name, *damage));
  return {committed.info, holds_on_rank_0(committed.is_saved || committed.is_being_saved)};
}

std::optional<CheckpointStorage::Restored> CheckpointStorage::restore_from_copies(
    const Load& load) {
  if (!has_agent_) return std::nullopt;
  const std::optional<RecoveryOffer>& offer = client_->opened().recovery;
  const std::vector<std::string> offers = ranks_.all_gather(offer ? "yes" : "");
  if (offers[0].empty()) return std::nullopt;
  std::string index;
  load_together([&] {
    if (ranks_.rank() != 0) return;
    reading("the copy of the state", [&] {
      if (bring_home(std::ranges::count(offers, "") == 0))
        index = wire::encode(index_own_pieces(offer.value()));
    });
  });
  index = ranks_.broadcast(index);
  if (index.empty()) return std::nullopt;

  auto manifest = wire::decode<Manifest>(index);
  const CheckpointInfo info = manifest.info;
  const std::string name = strf("the copy of step {}", info.step);
  const auto damage = load_together([&] {
    std::optional<CheckpointReader> reader;
    reading(name, [&] { reader.emplace(open_recovered(offer.value(), std::move(manifest))); });
    load(std::move(reader.value()), name);
  });
  if (damage) throw std::runtime_error(strf("{} is damaged: {}", name, *damage));
  return Restored{info, /*is_saved=*/false};
}

/// Fetches what rank 0's node lacks. Returns whether the snapshot is newer than every checkpoint.
bool CheckpointStorage::bring_home(bool all_have_offer) const {
  const RecoveryOffer& offer = client_->opened().recovery.value();
  const auto& [key, snapshot, checkpoint] = offer.recovery;
  const CheckpointFolder folder(home_.folder);
  const std::vector<CheckpointFolder::Entry> here = folder.list();
  const std::int64_t step_here = here.empty() ? -1 : here[0].step;
  const bool lacks_checkpoint =
      checkpoint && checkpoint->step > step_here && (checkpoint->replaces_older || here.empty());
  if (all_have_offer && snapshot &&
      snapshot->step > (lacks_checkpoint ? checkpoint->step : step_here)) {
    bring_metrics_home(offer, source_of_metrics(*snapshot), snapshot->id);
    return true;
  }
  if (!lacks_checkpoint) return false;
  const HeldCheckpoint wanted{key, checkpoint->step};
  bring_metrics_home(offer, checkpoint->node, wanted);
  Peer(checkpoint->node, offer.key)
      .fetch_checkpoint(wanted, folder, std::make_shared<FrozenChecks>());
  return false;
}

std::optional<CheckpointStorage::Restored> CheckpointStorage::restore_from_disk(const Load& load) {
  Candidates candidates(home_.folder);
  while (true) {
    Offer offer;
    std::string told;
    load_together([&] {
      if (ranks_.rank() != 0) return;
      const auto found = candidates.next();
      if (!found) return refuse_if_any_are_missing(candidates.complaints());
      offer = {found->first, identify_checkpoint(found->first).value_or(0)};
      told = wire::encode(found->second);
    });
    told = ranks_.broadcast(told);
    if (told.empty()) return std::nullopt;
    offer = wire::decode<Offer>(ranks_.broadcast(wire::encode(offer)));

    auto manifest = wire::decode<Manifest>(std::exchange(told, {}));
    const CheckpointInfo info = manifest.info;
    const auto damage = load_together(
        [&] { load({std::move(manifest), files_of(offer)}, name_of_checkpoint(offer.path)); });
    if (damage) {
      if (ranks_.rank() == 0) candidates.reject(*damage);
      continue;
    }
    candidates.set_damaged_aside(info.step);
    restored_from_disk_ = info.step;
    return Restored{info};
  }
}

std::unique_ptr<CheckpointFiles> CheckpointStorage::files_of(const Offer& offer) const {
  const bool is_at_home = ranks_.rank() == 0 || (has_agent_ && peers_.write_to_disk);
  if (is_at_home || identify_checkpoint(offer.path) == offer.identity)
    return std::make_unique<LocalFiles>(offer.path);
  return std::make_unique<RemoteFiles>(home_.server, offer.path.filename());
}

void CheckpointStorage::refuse_if_any_are_missing(
    const std::vector<std::string>& complaints) const {
  if (!complaints.empty()) {
    throw InputError(strf("{}; there is no earlier one, so restore it, or start a new run",
                          join(complaints, "; ")));
  }
  if (const auto& known = client_->opened().known) {
    throw InputError(
        strf("the run saved step {} in {} on {}, but rank 0 finds no checkpoint there; put that "
             "folder back, run rank 0 on that host, or start a new run",
             known->step, in_quotes(shown_path(home_.folder)), printable(known->host)));
  }
}

/// Returns the damage that any rank has met. If any rank is refused, all throw its InputError.
std::optional<std::string> CheckpointStorage::load_together(
    const std::function<void()>& load) const {
  // The first character of a rank's answer orders the results, from the best to the worst.
  enum Result : char { kLoaded = '0', kDamaged, kRefused };
  std::string answer(1, kLoaded);
  try {
    load();
  } catch (const DamagedCheckpoint& damage) {
    answer = std::string(1, kDamaged) + damage.what();
  } catch (const InputError& refusal) {
    answer = std::string(1, kRefused) + refusal.what();
  }
  // Of the ranks with the worst result, the first one speaks.
  const std::string worst = std::ranges::max(ranks_.all_gather(answer), {},
                                             [](const std::string& one) { return one.at(0); });
  if (worst[0] == kLoaded) return std::nullopt;
  if (worst[0] == kRefused) throw InputError(worst.substr(1));
  return worst.substr(1);
}

bool CheckpointStorage::can_snapshot() { return client_ && client_->has_free_slot() && has_agent_; }

bool CheckpointStorage::is_busy() {
  return client_ && (!client_->has_free_slot() || client_->is_saving());
}

void CheckpointStorage::note_not_taken() {
  client_->wait_for_saves();
  client_->note_lost_save();
}

void CheckpointStorage::save_last_snapshot() {
  if (client_) client_->save_last();
}

std::int64_t CheckpointStorage::wait_for_disk() {
  if (!client_) return 0;
  client_->wait_for_saves();
  return std::max(client_->saved_step(), restored_from_disk_);
}

}  // namespace dtrain::runtime
