#include "runtime/storage/replicator.h"

#include <algorithm>

#include "dtrain/run_directory.h"
#include "runtime/ipc/digest.h"

namespace dtrain::runtime {
namespace {

// Copies of snapshots may take this share of a node's processor time, and of the network's time.
constexpr double kShareOfCores = 0.005;
constexpr double kShareOfTime = 0.25;

void keep_metrics_beside(const CheckpointFolder& folder, const Shelf& shelf,
                         std::string_view text) {
  const fs::path file = shelf.metrics_beside(folder.root());
  if (!read_if_present(file).value_or("").starts_with(text))
    replace_file(file, text, Durability::kPowerLoss);
}

}  // namespace

Replicator::Replicator(SnapshotStore& store, const Options& options, Background::Post post,
                       std::function<void(const CopyReport&)> report)
    : store_(store),
      key_(digest_of(hmac(options.secret, {"copies"}))),
      cores_(options.cores),
      report_(std::move(report)),
      background_(std::move(post)) {}

void Replicator::serve(const std::string& address, const fs::path& run_dir) {
  shelf_->move_to(run_dir);
  if (server_ && endpoint_.host == address) return;
  try {
    endpoint_ =
        server_.emplace(ListeningAddress{address, address}, TransferServer::Options{key_, shelf_})
            .endpoint()
            .node;
  } catch (const std::system_error&) {
    endpoint_ = {address, 0};  // the first node that wants to leave a copy here reports it
  }
}

void Replicator::execute(const CopyCommand& command) {
  std::visit([this](const auto& one) { handle(one); }, command);
}

void Replicator::abandon_all() {
  for (Transfer& transfer : transfers_) transfer.stop.request_stop();
}

std::optional<RecoveryOffer> Replicator::on_open(const std::string& key, const channel::Home& home,
                                                 bool is_home) {
  const fs::path& folder = home.folder;
  if (!home.metrics.empty()) shelf_->note_metrics(folder, home.metrics);
  const auto found = std::ranges::find(recoveries_, key, &Recovery::folder);
  shelf_->note_folder(key, folder, is_home);
  if (found == recoveries_.end()) return std::nullopt;
  RecoveryOffer offer{*found, key_, endpoint_, {}, shelf_->metrics_of(folder)};
  for (const Recovery::Source& source : found->snapshot.value_or(Recovery::Snapshot{}).sources) {
    const auto part = source.node == endpoint_ && found->snapshot
                          ? shelf_->find(found->snapshot->id, source.ranks.at(0))
                          : std::nullopt;
    if (!part) continue;
    for (const auto& [rank, files] : part->files) {
      for (const auto& [id, memory] : files) offer.files_here[id] = memory->path();
    }
  }
  return offer;
}

void Replicator::on_committed(const SnapshotId& id) {
  std::erase_if(recoveries_, [&](const Recovery& one) { return one.folder == id.folder(); });
  closed_folders_.erase(id.folder());
}

void Replicator::on_closed(const std::string& series) {
  closed_folders_.insert(SnapshotId{series}.folder());
  remove_if([&](const SnapshotId& id) { return id.folder() == SnapshotId{series}.folder(); });
}

std::optional<SnapshotPart> Replicator::shelve(const SnapshotId& id) {
  std::optional<SnapshotPart> part = store_.hold(id);
  if (part) shelf_->put(*part);
  return part;
}

void Replicator::remove_if(const std::function<bool(const SnapshotId&)>& matches) {
  for (Transfer& transfer : transfers_) {
    if (transfer.id.number != 0 && matches(transfer.id)) transfer.stop.request_stop();
  }
  for (const SnapshotId& id : shelf_->remove_if(matches)) store_.let_go(id);
}

void Replicator::handle(const ListHoldings& list) {
  for (const SnapshotId& id : store_.list_committed()) shelve(id);
  const Holdings in_memory{list.ticket,
                           endpoint_,
                           shelf_->list_parts(),
                           {},
                           {closed_folders_.begin(), closed_folders_.end()}};
  try {
    background_.run(
        [holdings = in_memory, shelf = shelf_]() mutable {
          try {
            holdings.checkpoints = shelf->list_checkpoints();
          } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): it has none to give
          }
          return holdings;
        },
        report_);
  } catch (const std::system_error&) {
    report_(in_memory);
  }
}

void Replicator::handle(const CopySnapshot& copy) {
  const std::optional<SnapshotPart> part =
      copy.rank ? shelf_->find(copy.id, *copy.rank) : shelve(copy.id);
  // The ranks are done with the folder, and their last snapshot is on the disk.
  if (!part) return report_(CopyEnded{copy.ticket});
  transfer(copy.ticket, copy.id,
           [copy, part = *part, shelf = shelf_, key = key_, cores = cores_](const auto& stop) {
             const auto began = std::chrono::steady_clock::now();
             const double there =
                 Peer(copy.to, key, stop).leave_copy(part, copy.with_shared, *shelf);
             const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
             const double period = std::max((cpu_seconds() + there) / (kShareOfCores * cores),
                                            took.count() / kShareOfTime);
             return CopyEnded{.rest_seconds = period - took.count()};
           });
}

void Replicator::handle(const CopyCheckpoint& copy) {
  transfer(copy.ticket, {}, [copy, shelf = shelf_, key = key_, checks = checks_](const auto& stop) {
    const auto& [folder_key, step] = copy.checkpoint;
    Peer home(copy.from, key, stop);
    const auto seen = shelf->ranks_folder(folder_key);
    if (seen && identify_checkpoint(CheckpointFolder(*seen).path_of(step)) ==
                    home.identify(copy.checkpoint))
      return CopyEnded{};
    const CheckpointFolder folder(shelf->copies_folder(folder_key));
    // The metrics come first, so that no copy of a checkpoint is ever without its lines.
    const std::string metrics = home.fetch_metrics(copy.checkpoint);
    fs::create_directories(folder.root());
    keep_metrics_beside(folder, *shelf, metrics);
    home.fetch_checkpoint(copy.checkpoint, folder, checks);
    folder.keep_only(step);
    return CopyEnded{};
  });
}

void Replicator::handle(const SaveFromCopies& save) {
  transfer(save.ticket, {}, [save, shelf = shelf_, key = key_](const std::stop_token& stop) {
    const std::string folder_key = save.snapshot.id.folder();
    const CheckpointFolder folder(shelf->own_folder(folder_key));
    save_recovered(save.snapshot, key, folder, stop);
    keep_metrics_beside(
        folder, *shelf,
        Peer(source_of_metrics(save.snapshot), key, stop).fetch_metrics(save.snapshot.id));
    const bool is_copy = folder.root() == shelf->copies_folder(folder_key);
    return CopyEnded{.folder = is_copy ? "" : within_run(folder.root(), shelf->run_dir())};
  });
}

void Replicator::handle(const DropOlderCopies& drop) {
  remove_if([&](const SnapshotId& id) { return drop.covers(id); });
}

void Replicator::handle(const DropCopy& drop) {
  remove_if([&](const SnapshotId& id) { return id == drop.id; });
}

void Replicator::transfer(std::int64_t ticket, const SnapshotId& id, Work work) {
  const auto entry = transfers_.insert(transfers_.end(), {id});
  const auto end = [this, entry, ticket](CopyEnded ended) {
    // One that was given up is no news, and no fault of the network.
    if (entry->stop.stop_requested()) ended = {};
    transfers_.erase(entry);
    ended.ticket = ticket;
    report_(ended);
  };
  try {
    background_.run(
        [work = std::move(work), stop = entry->stop.get_token()] {
          try {
            return work(stop);
          } catch (const std::exception& error) {
            return CopyEnded{.problem = error.what()};
          }
        },
        end);
  } catch (const std::system_error& error) {
    end({.problem = error.what()});
  }
}

}  // namespace dtrain::runtime
