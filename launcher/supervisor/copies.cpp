#include "launcher/supervisor/copies.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "dtrain/text.h"
#include "launcher/supervisor/recovery_plan.h"

namespace dtrain::launch {
namespace {

constexpr Duration kRestAfterFailure = std::chrono::seconds(5);

}  // namespace

void Copies::adopt(int next_attempt) {
  last_ticket_ = std::max(last_ticket_, std::int64_t{next_attempt} << 32);
  has_lost_a_part_ = is_enabled_;
}

void Copies::on_join(const Node& node, bool is_spare) {
  if (!is_enabled_) return;
  members_[node.id] = {node.host};
  if (is_spare) ask(node.id);
}

void Copies::on_node_lost(NodeId node) {
  if (members_.erase(node) == 0) return;
  holdings_.erase(node);
  const bool had_ranks = std::erase(line_up_, node) > 0;
  has_lost_a_part_ = has_lost_a_part_ || had_ranks;
  for (auto& [key, folder] : folders_) {
    // The parts that have arrived may be just those that the lost node had, so they stay for now.
    if (folder.round && !had_ranks && folder.round->involved.contains(node)) drop_round(folder);
    if (folder.next_write && folder.next_write->home == node) folder.next_write.reset();
  }
  std::erase_if(writes_, [node](const auto& write) {
    return write.second.node == node || write.second.home == node;
  });
}

void Copies::on_report(NodeId node, const runtime::CopyReport& report, Time now) {
  if (members_.contains(node)) std::visit([&](const auto& one) { handle(node, one, now); }, report);
}

void Copies::handle(NodeId node, const runtime::Holdings& holdings, Time /*now*/) {
  Member& member = members_.at(node);
  if (holdings.ticket != member.listing) return;
  member.endpoint = holdings.endpoint;
  if (first_fresh_listing_ != 0 && holdings.ticket >= first_fresh_listing_)
    holdings_[node] = holdings;
}

void Copies::handle(NodeId node, const runtime::CopyEnded& ended, Time now) {
  if (const auto write = writes_.extract(ended.ticket)) return end_write(write.mapped(), ended);
  for (auto& [key, folder] : folders_) {
    std::optional<Round>& round = folder.round;
    if (!round || round->ticket != ended.ticket || round->awaited.erase(node) == 0) continue;
    folder.rests_until = std::max(folder.rests_until, now + from_seconds(ended.rest_seconds));
    if (!ended.problem.empty()) {
      // A node that has just died is not known to be lost yet.
      if (folder.has_failed)
        warn(node, "cannot copy its snapshot to another node: " + ended.problem);
      folder.has_failed = true;
      folder.rests_until = now + kRestAfterFailure;
      drop_round(folder);
    } else if (round->awaited.empty()) {
      if (!folder.copied)
        actions_.emplace_back(Record{"copy_ready", attempt_, {{"step", round->snapshot.step}}});
      folder.copied = round->snapshot;
      folder.has_failed = false;
      for (const auto& member : members_)
        tell(member.first, runtime::DropOlderCopies{round->snapshot.id});
      round.reset();
    }
  }
}

void Copies::end_write(const Write& write, const runtime::CopyEnded& ended) {
  const auto& [key, step] = write.checkpoint;
  const std::string& host = members_.at(write.node).host;
  if (ended.problem.empty()) {
    Record::Fields fields{{"step", step}, {"host", host}};
    if (!ended.folder.empty()) fields.emplace_back("folder", ended.folder);
    actions_.emplace_back(
        Record{ended.folder.empty() ? "checkpoint_copied" : "checkpoint_saved", attempt_, fields});
  } else if (!write.home) {
    actions_.emplace_back(Say{strf("warning: the checkpoint of step {} is not saved: {}", step,
                                   printable(ended.problem))});
  } else if (!folders_[key].next_write) {  // or else it may merely have been pruned
    warn(write.node, strf("cannot copy the checkpoint of step {}: {}", step, ended.problem));
  }
}

void Copies::on_committed(const runtime::SnapshotId& id, std::int64_t step,
                          std::set<NodeId> nodes) {
  if (!is_enabled_) return;
  recovering_.erase(id.folder());
  folders_[id.folder()].uncopied = {id, step, std::move(nodes)};
}

void Copies::on_transient(const runtime::SnapshotId& id) {
  if (!is_enabled_) return;
  recovering_.erase(id.folder());
  Folder& folder = folders_[id.folder()];
  folder.uncopied.reset();
  if (folder.round) drop_round(folder);
  if (!std::exchange(folder.copied, std::nullopt)) return;
  for (const auto& member : members_) tell(member.first, runtime::DropOlderCopies{id});
}

void Copies::on_saved(NodeId home, const runtime::HeldCheckpoint& checkpoint) {
  if (is_enabled_) folders_[checkpoint.folder].next_write = {0, home, checkpoint};
}

bool Copies::has_copy(const std::string& folder) const {
  return folders_.contains(folder) && folders_.at(folder).copied;
}

/// The next node in the attempt, or else a spare. Another machine is better than the same one.
std::optional<NodeId> Copies::holder_for(NodeId node) const {
  const auto own = std::ranges::find(line_up_, node);
  if (own == line_up_.end()) return std::nullopt;
  std::optional<NodeId> on_same_host;
  const auto is_ideal = [&](NodeId other) {
    if (other == node || !members_.at(other).endpoint) return false;
    on_same_host = on_same_host.value_or(other);
    return members_.at(other).host != members_.at(node).host;
  };
  for (std::ptrdiff_t step = 1; step < std::ssize(line_up_); ++step) {
    const NodeId other = line_up_.begin()[(own - line_up_.begin() + step) % std::ssize(line_up_)];
    if (is_ideal(other)) return other;
  }
  for (const auto& member : members_) {
    if (is_ideal(member.first)) return member.first;
  }
  return on_same_host;
}

void Copies::advance(Time now) {
  for (auto& [key, folder] : folders_) {
    if (folder.uncopied)
      folder.uncopied->committed_at = std::min(folder.uncopied->committed_at, now);
    if (now >= deadline_of(folder)) begin_round(folder);
    const bool is_busy = std::ranges::any_of(
        writes_, [&](const auto& write) { return write.second.checkpoint.folder == key; });
    if (folder.next_write && !is_busy) begin_write(folder);
  }
}

Time Copies::deadline_of(const Folder& folder) const {
  const bool is_wanted = folder.uncopied && !folder.round && is_attempt_on_ && !has_lost_a_part_;
  return is_wanted && holder_for(*folder.uncopied->nodes.begin()) ? folder.rests_until : kNever;
}

Time Copies::deadline() const {
  Time next = listing_due_at_;
  for (const auto& folder : folders_) next = std::min(next, deadline_of(folder.second));
  return next;
}

void Copies::begin_round(Folder& folder) {
  const Snapshot snapshot = std::exchange(folder.uncopied, std::nullopt).value();
  Round& round =
      folder.round.emplace(Round{snapshot, ++last_ticket_, snapshot.nodes, snapshot.nodes});
  for (const NodeId node : snapshot.nodes) {
    const std::optional<NodeId> holder = holder_for(node);
    if (!holder) return drop_round(folder);
    round.involved.insert(*holder);
    tell(node,
         runtime::CopySnapshot{round.ticket, snapshot.id, members_.at(*holder).endpoint.value(),
                               /*with_shared=*/snapshot.nodes.size() == 1});
  }
}

// Its snapshot is not tried again, or this command might arrive late and drop the second try.
void Copies::drop_round(Folder& folder) {
  const Round round = std::exchange(folder.round, std::nullopt).value();
  for (const NodeId node : round.involved) tell(node, runtime::DropCopy{round.snapshot.id});
}

void Copies::begin_write(Folder& folder) {
  Write write = std::exchange(folder.next_write, std::nullopt).value();
  const NodeId home = write.home.value();
  const std::optional<NodeId> holder = holder_for(home);
  if (!holder || !members_.at(home).endpoint) return;
  write.node = *holder;
  writes_[++last_ticket_] = write;
  tell(*holder,
       runtime::CopyCheckpoint{last_ticket_, write.checkpoint, members_.at(home).endpoint.value()});
}

bool Copies::list_holdings(Time now, Duration patience) {
  if (first_fresh_listing_ == 0) first_fresh_listing_ = last_ticket_ + 1;
  for (const auto& [node, member] : members_) {
    if (member.listing >= first_fresh_listing_) continue;
    ask(node);
    listing_due_at_ = now + patience;
  }
  if (holdings_.size() == members_.size() || now >= listing_due_at_) listing_due_at_ = kNever;
  return listing_due_at_ == kNever;
}

void Copies::stop_listing() {
  first_fresh_listing_ = 0;
  listing_due_at_ = kNever;
  holdings_.clear();
}

std::vector<runtime::Recovery> Copies::begin_attempt(int number, const std::vector<Node>& nodes,
                                                     bool is_first_of_job) {
  attempt_ = number;
  is_attempt_on_ = true;
  const bool has_listed = is_enabled_ && first_fresh_listing_ != 0;
  std::vector<PlannedRecovery> plans = plan_recoveries(holdings_);
  stop_listing();
  if (!has_listed) return {};
  line_up_.clear();
  for (const Node& node : nodes) line_up_.push_back(node.id);
  recovering_.clear();
  std::vector<runtime::Recovery> recoveries;
  for (PlannedRecovery& plan : plans) {
    runtime::Recovery& recovery = plan.recovery;
    if (recovery.checkpoint) recovery.checkpoint->replaces_older = !is_first_of_job;
    if (!is_first_of_job) recovering_.insert(recovery.folder);
    std::optional<Round>& round = folders_[recovery.folder].round;
    if (round && recovery.snapshot && recovery.snapshot->id == round->snapshot.id) round.reset();
    if (recovery.snapshot && plan.has_newer_snapshot()) {
      const std::int64_t step = recovery.snapshot->step;
      actions_.emplace_back(Say{strf("going on from the copy of step {}, which is {} old", step,
                                     format_seconds(std::ceil(plan.age_seconds * 10) / 10)),
                                /*to_all_nodes=*/true});
      actions_.emplace_back(
          Record{"copy_restored", number, {{"step", step}, {"age_seconds", plan.age_seconds}}});
    }
    recoveries.push_back(std::move(recovery));
  }
  for (auto& [key, folder] : folders_) {
    if (folder.round) drop_round(folder);
    folder = {.next_write = folder.next_write};
  }
  has_lost_a_part_ = false;
  return recoveries;
}

void Copies::save_from_copies(NodeId saver) {
  if (std::exchange(has_saved_from_copies_, true) || !members_.contains(saver)) return;
  for (const PlannedRecovery& plan : plan_recoveries(holdings_)) {
    const auto& snapshot = plan.recovery.snapshot;
    if (!snapshot || !plan.has_newer_snapshot()) continue;
    actions_.emplace_back(Say{strf("saving step {} on {}, from the copy", snapshot->step,
                                   printable(members_.at(saver).host))});
    writes_[++last_ticket_] = {saver, std::nullopt, {plan.recovery.folder, snapshot->step}};
    tell(saver, runtime::SaveFromCopies{last_ticket_, *snapshot});
  }
}

void Copies::give_up() {
  writes_.clear();
  for (auto& folder : folders_) folder.second.next_write.reset();
  has_saved_from_copies_ = true;
}

std::optional<CopyStatus> Copies::status(Time now) const {
  std::optional<Snapshot> newest;
  for (const auto& [key, folder] : folders_) {
    if (folder.copied && (!newest || folder.copied->committed_at > newest->committed_at))
      newest = folder.copied;
  }
  if (!newest) return std::nullopt;
  return CopyStatus{newest->step, to_seconds(now - newest->committed_at)};
}

void Copies::ask(NodeId node) {
  tell(node, runtime::ListHoldings{members_.at(node).listing = ++last_ticket_});
}

void Copies::tell(NodeId node, const runtime::CopyCommand& command) {
  if (members_.contains(node)) actions_.emplace_back(Command{node, command});
}

void Copies::warn(NodeId node, const std::string& what) {
  if (std::exchange(has_warned_, true)) return;
  actions_.emplace_back(Say{strf("warning: {} {}; losing a node may cost more than it should",
                                 printable(members_.at(node).host), printable(what))});
}

}  // namespace dtrain::launch
