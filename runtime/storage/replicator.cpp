#include "runtime/storage/replicator.h"

#include "dtrain/overloaded.h"

namespace dtrain::runtime {

Replicator::Replicator(Mover& mover, SnapshotStore::Callbacks callbacks,
                       std::function<void(const CopyReport&)> report)
    : mover_(mover),
      store_(mover, std::move(callbacks),
             {std::bind_front(&Replicator::on_open, this),
              [this](const std::string& key) {
                closed_folders_.insert(key);
                remove_if([&](const SnapshotId& id) { return id.folder() == key; });
              }}),
      report_(std::move(report)) {}

void Replicator::serve(const std::string& address, const fs::path& run_dir) {
  shelf_.move_to(run_dir);
  own_ = mover_.serve(address);
}

void Replicator::begin_attempt(SnapshotStore::Attempt attempt, std::vector<Recovery> recoveries) {
  recoveries_ = std::move(recoveries);
  store_.begin_attempt(std::move(attempt));
}

void Replicator::execute(const SnapshotCommand& command) {
  std::visit([this](const auto& one) { store_.execute(one); }, command);
  if (const auto* const commit = std::get_if<CommitSnapshot>(&command)) {
    const std::string key = commit->id.folder();
    std::erase_if(recoveries_, [&](const Recovery& one) { return one.folder == key; });
    closed_folders_.erase(key);
  }
}

void Replicator::execute(const CopyCommand& command) {
  const Overloaded handle{
      [&](const ListHoldings& order) { list(order.ticket); },
      [&](const CopySnapshot& copy) {
        const auto part = copy.rank ? shelf_.find(copy.id, *copy.rank) : shelve(copy.id);
        // Without it, the ranks are done with the folder, and their last snapshot is on the disk.
        part ? transfer(copy.ticket, command, *part) : report_(CopyEnded{copy.ticket});
      },
      [&](const DropOlderCopies& drop) {
        remove_if(std::bind_front(&DropOlderCopies::covers, drop));
      },
      [&](const DropCopy& drop) { remove_if([&](const SnapshotId& id) { return id == drop.id; }); },
      [&](const auto& order) { transfer(order.ticket, command); }};
  std::visit(handle, command);
}

void Replicator::abandon_all() {
  store_.abandon_saves();
  for (Transfer& transfer : transfers_) transfer.stop.request_stop();
}

std::optional<RecoveryOffer> Replicator::on_open(const std::string& key, const channel::Home& home,
                                                 bool is_home) {
  if (!home.metrics.empty()) shelf_.note_metrics(home.folder, home.metrics);
  shelf_.note_folder(key, home.folder, is_home);
  const auto found = std::ranges::find(recoveries_, key, &Recovery::folder);
  if (found == recoveries_.end()) return std::nullopt;

  RecoveryOffer offer{*found, own_.key, own_.node, {}, shelf_.metrics_of(home.folder)};
  const Recovery::Snapshot snapshot = found->snapshot.value_or(Recovery::Snapshot{});
  for (const Recovery::Source& source : snapshot.sources) {
    const auto part =
        source.node == own_.node ? shelf_.find(snapshot.id, source.ranks.at(0)) : std::nullopt;
    if (!part) continue;
    for (const auto& [rank, files] : part->files) {
      for (const auto& [id, memory] : files) offer.files_here[id] = memory->path();
    }
  }
  return offer;
}

void Replicator::list(std::int64_t ticket) {
  for (const SnapshotId& id : store_.list_committed()) shelve(id);
  Holdings holdings{ticket, own_.node, shelf_.list_parts()};
  holdings.closed_folders.assign(closed_folders_.begin(), closed_folders_.end());
  mover_.list([this, holdings](const std::vector<HeldCheckpoint>& on_disk) mutable {
    holdings.checkpoints = on_disk;
    report_(holdings);
  });
}

std::optional<SnapshotPart> Replicator::shelve(const SnapshotId& id) {
  std::optional<SnapshotPart> part = store_.hold(id);
  if (part) shelf_.put(*part);
  return part;
}

void Replicator::remove_if(const std::function<bool(const SnapshotId&)>& matches) {
  for (Transfer& transfer : transfers_) {
    if (transfer.id.number != 0 && matches(transfer.id)) transfer.stop.request_stop();
  }
  for (const SnapshotId& id : shelf_.remove_if(matches)) store_.let_go(id);
}

void Replicator::transfer(std::int64_t ticket, const CopyCommand& order, const SnapshotPart& part) {
  const auto entry = transfers_.insert(transfers_.end(), {part.id});
  mover_.copy(order, part, entry->stop.get_token(), [this, entry, ticket](CopyEnded ended) {
    // One that was given up is no news, and no fault of the network.
    if (entry->stop.stop_requested()) ended = {};
    transfers_.erase(entry);
    ended.ticket = ticket;
    report_(ended);
  });
}

}  // namespace dtrain::runtime
