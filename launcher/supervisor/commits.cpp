#include "launcher/supervisor/commits.h"

#include <algorithm>
#include <utility>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

std::string not_saved(std::int64_t step, const std::string& reason) {
  return strf("the checkpoint of step {} is not saved: {}", step, reason);
}

}  // namespace

void Commits::adopt(const KnownCheckpoints& known, int next_attempt) {
  for (const auto& [folder, checkpoint] : known) known_[folder] = checkpoint;
  last_ticket_ = std::int64_t{next_attempt} << 32;
}

bool Commits::would_keep_snapshots(const std::vector<Node>& nodes) const {
  return std::ranges::equal(nodes, line_up_, {}, &Node::id);
}

void Commits::begin_attempt(int number, const std::vector<Node>& nodes) {
  if (!would_keep_snapshots(nodes)) committed_.clear();
  // The new attempt goes on from an earlier state, or else still has the snapshot to save.
  for (Loss& loss : losses_) {
    loss.is_owed = loss.is_owed && std::ranges::any_of(committed_, [&](const auto& entry) {
                     return entry.second.id.folder() == loss.folder && !entry.second.is_on_disk;
                   });
  }
  attempt_ = number;
  pending_.clear();
  line_up_.clear();
  hosts_.clear();
  for (const Node& node : nodes) hosts_[line_up_.emplace_back(node.id)] = node.host;
}

void Commits::on_report(NodeId node, const SnapshotReport& report, Time now) {
  if (took_part(node)) std::visit([&](const auto& one) { handle(node, one, now); }, report);
}

void Commits::handle(NodeId node, const runtime::SnapshotReady& ready, Time /*now*/) {
  if (ready.attempt != attempt_) return;
  const std::pair key(ready.id.series, ready.id.number);
  Snapshot& snapshot = pending_.try_emplace(key, Snapshot{ready.id, ready.step}).first->second;
  if (snapshot.nodes.insert(node).second) snapshot.ranks += ready.ranks;
  if (snapshot.ranks < ready.world_size) return;
  const Snapshot& whole = committed_[ready.id.series] = std::move(pending_.extract(key).mapped());
  tell(whole.nodes, runtime::CommitSnapshot{whole.id});
  // After a change of nodes, the latest checkpoint may be on only one of them.
  if (ready.is_for_disk || whole.is_for_disk || copies_.is_recovering(whole.id.folder()))
    begin_save(whole);
  if (ready.is_transient) return copies_.on_transient(whole.id);
  copies_.on_committed(whole.id, whole.step, whole.nodes);
}

void Commits::begin_save(const Snapshot& snapshot) {
  saves_[++last_ticket_] = {snapshot, snapshot.nodes};
  tell(snapshot.nodes, runtime::SaveSnapshot{snapshot.id, last_ticket_});
}

void Commits::handle(NodeId node, const runtime::SaveEnded& ended, Time now) {
  const auto found = saves_.find(ended.ticket);
  if (found == saves_.end() || !found->second.awaited.contains(node)) return;
  Save& save = found->second;
  const std::int64_t step = save.snapshot.step;
  if (ended.is_saved) {
    if (!std::exchange(save.snapshot.is_on_disk, true) || !ended.warning.empty())
      save.warning = printable(ended.warning);
    if (Snapshot* const committed = find_committed(save.snapshot.id)) committed->is_on_disk = true;
    const std::string folder = save.snapshot.id.folder();
    std::erase_if(
        losses_, [&](const Loss& loss) { return loss.folder == folder && loss.save.step == step; });
    for (Loss& loss : losses_)
      loss.is_owed = loss.is_owed && (loss.folder != folder || loss.save.step > step);
  }
  if (ended.is_saved && ended.is_home) copies_.on_saved(node, {save.snapshot.id.folder(), step});
  if (ended.is_saved && !ended.folder.empty()) {
    known_[ended.folder] = {step, hosts_.at(node)};
    actions_.emplace_back(
        Record{"checkpoint_saved",
               attempt_,
               {{"step", step}, {"folder", ended.folder}, {"host", hosts_.at(node)}}});
  }
  save.awaited.erase(node);
  // A node that fails without a warning has left it to one that knows the cause and ends by itself.
  if (!ended.is_saved && !ended.warning.empty()) abandon(ended.ticket, printable(ended.warning));
  close_if_done(ended.ticket, now);
}

void Commits::handle(NodeId node, const runtime::SaveWanted& wanted, Time /*now*/) {
  if (const auto pending = pending_.find({wanted.id.series, wanted.id.number});
      pending != pending_.end())
    pending->second.is_for_disk = true;
  for (auto& [ticket, save] : saves_) {
    if (save.snapshot.id != wanted.id) continue;
    // A node that has already answered needs a save after this one.
    save.is_wanted_again = save.is_wanted_again || !save.awaited.contains(node);
    return;
  }
  if (const Snapshot* const committed = find_committed(wanted.id)) begin_save(*committed);
}

Commits::Snapshot* Commits::find_committed(const runtime::SnapshotId& id) {
  const auto found = committed_.find(id.series);
  return found != committed_.end() && found->second.id == id ? &found->second : nullptr;
}

// However often a checkpoint is tried, it is lost once.
void Commits::note_loss(const std::string& folder, std::int64_t step, const std::string& warning) {
  for (Loss& loss : losses_) {
    if (loss.folder != folder || loss.save.step != step) continue;
    loss.is_owed = true;
    return;
  }
  losses_.push_back({folder, {step, warning}});
  actions_.emplace_back(Say{"warning: " + warning});
  actions_.emplace_back(Record{"checkpoint_lost", attempt_, {{"step", step}, {"detail", warning}}});
}

std::vector<LostSave> Commits::lost_saves() const {
  std::vector<LostSave> lost;
  std::ranges::transform(losses_, std::back_inserter(lost), &Loss::save);
  return lost;
}

std::optional<std::string> Commits::last_checkpoint_lost() const {
  const auto last = std::ranges::find(losses_.rbegin(), losses_.rend(), true, &Loss::is_owed);
  return last == losses_.rend() ? std::nullopt : std::optional(last->save.detail);
}

void Commits::on_node_lost(NodeId node, Time now) {
  if (!took_part(node)) return;
  const std::string reason = strf("{} was lost with its part", printable(hosts_.at(node)));
  const auto is_held_there = [node](const auto& entry) {
    return entry.second.nodes.contains(node);
  };
  for (const auto& [series, snapshot] : committed_) {
    if (snapshot.is_on_disk || !snapshot.nodes.contains(node) || is_being_saved(snapshot) ||
        copies_.has_copy(snapshot.id.folder()))
      continue;
    actions_.emplace_back(Say{strf("the snapshot of step {} is gone: {}", snapshot.step, reason)});
  }
  std::erase_if(pending_, is_held_there);
  std::erase_if(committed_, is_held_there);
  for (const auto& [ticket, save] : std::map(saves_)) {
    if (saves_.at(ticket).awaited.erase(node) == 0) continue;
    abandon(ticket, not_saved(save.snapshot.step, reason));
    close_if_done(ticket, now);
  }
}

bool Commits::is_being_saved(const Snapshot& snapshot) const {
  return std::ranges::any_of(
      saves_, [&](const auto& save) { return save.second.snapshot.id == snapshot.id; });
}

void Commits::save_all(const Demand& demand, Time now) {
  try_again_at_ = kNever;
  for (auto& [series, snapshot] : committed_) {
    const bool is_owed = std::ranges::any_of(losses_, [&](const Loss& loss) {
      return loss.is_owed && loss.folder == snapshot.id.folder();
    });
    if (snapshot.is_on_disk || is_being_saved(snapshot) || (demand.only_owed && !is_owed)) continue;
    if (!std::exchange(snapshot.had_last_chance, true)) {
      actions_.emplace_back(
          Say{strf("saving step {}, which all ranks had reached", snapshot.step)});
      begin_save(snapshot);
      continue;
    }
    const Time next = snapshot.last_failure + runtime::kBetweenSaves;
    if (!demand.tries_again ||
        std::max(next, now) - runtime::kTimeToSaveAgain >= snapshot.first_failure)
      continue;
    if (now >= next) {
      begin_save(snapshot);
    } else {
      try_again_at_ = std::min(try_again_at_, next);
    }
  }
}

void Commits::give_up(const std::string& reason, Time now) {
  try_again_at_ = kNever;
  for (auto& committed : committed_) {
    committed.second.had_last_chance = true;
    committed.second.first_failure = now - runtime::kTimeToSaveAgain;
  }
  while (!saves_.empty()) {
    auto& [ticket, save] = *saves_.begin();
    abandon(ticket, not_saved(save.snapshot.step, reason));
    save.awaited.clear();
    save.is_wanted_again = false;
    close_if_done(ticket, now);
  }
}

void Commits::abandon(std::int64_t ticket, const std::string& warning) {
  Save& save = saves_.at(ticket);
  if (save.snapshot.is_on_disk || std::exchange(save.is_abandoned, true)) return;
  save.warning = warning;
  tell(save.awaited, runtime::AbandonSave{ticket});
}

void Commits::close_if_done(std::int64_t ticket, Time now) {
  if (!saves_.at(ticket).awaited.empty()) return;
  Save save = std::move(saves_.extract(ticket).mapped());
  Snapshot* const committed = find_committed(save.snapshot.id);
  if (!save.snapshot.is_on_disk) {
    if (save.warning.empty())
      save.warning = not_saved(save.snapshot.step, "the connection between two nodes broke");
    note_loss(save.snapshot.id.folder(), save.snapshot.step, save.warning);
    if (committed != nullptr) {
      committed->first_failure = std::min(committed->first_failure, now);
      committed->last_failure = now;
    }
  } else if (!save.warning.empty()) {
    actions_.emplace_back(Say{"warning: " + save.warning});
  }
  if (save.is_wanted_again && committed != nullptr) begin_save(*committed);
}

void Commits::tell(const std::set<NodeId>& nodes, const SnapshotCommand& command) {
  for (const NodeId node : nodes) actions_.emplace_back(Command{node, command});
}

}  // namespace dtrain::launch
