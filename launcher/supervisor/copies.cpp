#include "launcher/supervisor/copies.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

constexpr Duration kRestAfterFailure = std::chrono::seconds(5);

}  // namespace

void Copies::adopt(const Marks& marks, int next_attempt) {
  last_ticket_ = std::max(last_ticket_, std::int64_t{next_attempt} << 32);
  has_lost_a_part_ = needs_repair_ = is_enabled_;
  for (const auto& [folder, mark] : marks) {
    Mark& own = marks_[folder];
    if (std::pair(mark.attempt, mark.copied) > std::pair(own.attempt, own.copied)) own = mark;
  }
}

void Copies::on_join(const Node& node, bool is_spare) {
  if (!is_enabled_) return;
  members_[node.id] = {node.host};
  needs_repair_ = is_recovering();
  if (is_spare) ask(node.id);
}

void Copies::on_node_lost(NodeId node) {
  if (members_.erase(node) == 0) return;
  const bool had_ranks = std::erase(line_up_, node) > 0;
  has_lost_a_part_ = has_lost_a_part_ || had_ranks;
  needs_repair_ = is_recovering();
  for (auto& [key, folder] : folders_) {
    // The parts that have arrived may be just those that the lost node had, so they stay for now.
    if (!had_ranks) copy_again_without(node, folder);
    if (folder.next_write && folder.next_write->home == node) folder.next_write.reset();
  }
  std::erase_if(writes_, [node](const auto& write) {
    return write.second.node == node || write.second.home == node;
  });
  std::erase_if(repairs_, [node](const auto& one) {
    return one.second.from == node || one.second.to == node;
  });
  if (!had_ranks) return;
  for (auto& [id, member] : members_) member = {member.host, member.endpoint};
}

void Copies::copy_again_without(NodeId holder, Folder& folder) {
  if (!folder.next_write && folder.last_write && folder.last_write->node == holder &&
      members_.contains(folder.last_write->home.value_or(holder)))
    folder.next_write = folder.last_write;
  if (folder.round && folder.round->involved.contains(holder)) {
    if (folder.uncopied) return drop_round(folder);
    folder.uncopied = folder.round->snapshot;
    folder.round.reset();
  }
  if (!folder.holders.contains(holder)) return;
  folder.rests_until = Time();
  if (!folder.uncopied && !folder.round && !folder.has_failed) folder.uncopied = folder.copied;
}

bool Copies::on_report(NodeId node, const runtime::CopyReport& report, Time now) {
  const Marks before = marks_;
  if (members_.contains(node)) std::visit([&](const auto& one) { handle(node, one, now); }, report);
  return marks_ != before;
}

void Copies::handle(NodeId node, const runtime::Holdings& holdings, Time /*now*/) {
  Member& member = members_.at(node);
  if (holdings.ticket != member.listing) return;
  member.endpoint = holdings.endpoint;
  member.held = holdings;
  for (const std::string& folder : holdings.closed_folders) {
    if (!is_attempt_on_ && marks_.contains(folder)) marks_[folder].copied = 0;
  }
}

void Copies::handle(NodeId node, const runtime::CopyEnded& ended, Time now) {
  if (const auto write = writes_.extract(ended.ticket)) return end_write(write.mapped(), ended);
  if (const auto repair = repairs_.extract(ended.ticket); repair && ended.problem.empty()) {
    const auto& [from, to, part] = repair.mapped();
    if (auto& held = members_.at(to).held) held->parts.push_back(part);
    if (repairs_.empty())
      actions_.emplace_back(Record{"copy_repaired", attempt_, {{"step", part.step}}});
  }
  // Either end of a round drops parts, and the next attempt may need just those.
  if (has_lost_a_part_) return;
  for (auto& [key, folder] : folders_) {
    std::optional<Round>& round = folder.round;
    if (!round || round->ticket != ended.ticket || round->awaited.erase(node) == 0) continue;
    if (first_fresh_listing_ != 0) first_fresh_listing_ = last_ticket_ + 1;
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
      folder.holders = round->involved;
      marks_[key].copied = round->snapshot.step;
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
  marks_[id.folder()].copied = 0;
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
  std::optional<NodeId> on_same_host;
  const auto is_ideal = [&](NodeId other) {
    if (other == node || !members_.at(other).endpoint) return false;
    on_same_host = on_same_host.value_or(other);
    return members_.at(other).host != members_.at(node).host;
  };
  for (std::ptrdiff_t step = 1; step <= std::ssize(line_up_); ++step) {
    const NodeId other = line_up_.begin()[(own - line_up_.begin() + step) % std::ssize(line_up_)];
    if (is_ideal(other)) return other;
  }
  for (const auto& member : members_) {
    if (is_ideal(member.first)) return member.first;
  }
  return on_same_host;
}

Copies::Plans Copies::plan() const {
  std::map<NodeId, runtime::Holdings> holdings;
  for (const auto& [node, member] : members_) {
    if (member.held) holdings[node] = *member.held;
  }
  return plan_recoveries(holdings, marks_);
}

void Copies::repair() {
  for (const auto& [node, member] : members_) {
    if (member.listing == 0) ask(node);
  }
  needs_repair_ =
      !std::ranges::all_of(members_, [](const auto& one) { return one.second.held.has_value(); });
  if (needs_repair_) return;
  for (const auto& [key, planned] : plan()) {
    if (!has_lost_a_part_ && !recovering_.contains(key)) continue;
    copy_checkpoint_if_lone(planned);
    if (!planned.has_newer_snapshot()) continue;
    for (const auto& lone : planned.lone_parts) pass_on(planned.recovery.snapshot.value().id, lone);
  }
}

void Copies::pass_on(const runtime::SnapshotId& id, const PlannedRecovery::Part& lone) {
  const auto is_it = [&](const runtime::HeldPart& part) {
    return part.id == id && part.ranks.at(0) == lone.rank && (part.has_shared || !lone.with_shared);
  };
  const std::optional<NodeId> to = holder_for(lone.holder);
  if (!to || std::ranges::any_of(repairs_, [&](const auto& one) { return is_it(one.second.part); }))
    return;
  runtime::HeldPart part =
      *std::ranges::find_if(members_.at(lone.holder).held.value().parts, is_it);
  part.has_shared = lone.with_shared;
  repairs_[++last_ticket_] = {lone.holder, *to, part};
  tell(lone.holder, runtime::CopySnapshot{last_ticket_, id, members_.at(*to).endpoint.value(),
                                          lone.with_shared, lone.rank});
}

void Copies::copy_checkpoint_if_lone(const PlannedRecovery& plan) {
  if (plan.checkpoint_holders.size() != 1) return;
  const runtime::HeldCheckpoint lone{plan.recovery.folder, plan.recovery.checkpoint.value().step};
  Folder& folder = folders_[lone.folder];
  const auto& last = folder.last_write;
  const bool is_seen_to = last && last->checkpoint.step >= lone.step &&
                          members_.contains(last->node) && members_.contains(last->home.value());
  if (!folder.next_write && !is_seen_to)
    folder.next_write = {0, *plan.checkpoint_holders.begin(), lone};
}

void Copies::advance(Time now) {
  // The job may no longer be about to start an attempt, so nothing else need come to clear these.
  if (now >= listing_due_at_) listing_due_at_ = kNever;
  if (now >= state_due_at_) state_due_at_ = kNever;
  if (needs_repair_) repair();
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
  Time next = std::min(listing_due_at_, state_due_at_);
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
  Write write = folder.next_write.value();
  const NodeId home = write.home.value();
  const std::optional<NodeId> holder = holder_for(home);
  if (!holder || !members_.at(home).endpoint) return;
  write.node = *holder;
  folder.next_write.reset();
  folder.last_write = writes_[++last_ticket_] = write;
  tell(*holder,
       runtime::CopyCheckpoint{last_ticket_, write.checkpoint, members_.at(home).endpoint.value()});
}

bool Copies::list_holdings(Time now, Duration patience) {
  if (first_fresh_listing_ == 0) first_fresh_listing_ = last_ticket_ + 1;
  listing_due_at_ = state_due_at_ = kNever;
  for (auto& [node, member] : members_) {
    if (member.listing < first_fresh_listing_) ask(node);
    member.due_at = std::min(member.due_at, now + patience);
    if (!member.held && now < member.due_at)
      listing_due_at_ = std::min(listing_due_at_, member.due_at);
  }
  return listing_due_at_ == kNever;
}

/// The step that was on two nodes, and the earlier one that is left of it.
std::optional<std::pair<std::int64_t, std::int64_t>> Copies::find_setback(
    const Plans& plans) const {
  for (const auto& [folder, mark] : marks_) {
    const std::int64_t left = plans.contains(folder) ? plans.at(folder).step() : 0;
    if (left < mark.copied) return std::pair(mark.copied, left);
  }
  return std::nullopt;
}

bool Copies::awaits_state(Time now, Duration patience, std::optional<Duration> for_all) {
  const Plans plans = plan();
  const auto setback = find_setback(plans);
  const bool is_all_gone = for_all && has_lost_a_part_ && plans.empty();
  if (!setback && !is_all_gone) return false;
  if (is_all_gone) patience = *for_all;
  if (!awaits_state_since_) {
    awaits_state_since_ = now;
    actions_.emplace_back(
        Say{strf("waiting up to {} for a lost node, since those that are here lack {}",
                 format_seconds(to_seconds(patience)),
                 setback ? strf("step {}", setback->first) : "the checkpoint"),
            /*to_all_nodes=*/true});
  }
  if (now < *awaits_state_since_ + patience) state_due_at_ = *awaits_state_since_ + patience;
  return state_due_at_ != kNever;
}

void Copies::stop_listing() {
  first_fresh_listing_ = 0;
  listing_due_at_ = state_due_at_ = kNever;
  awaits_state_since_.reset();
}

std::vector<runtime::Recovery> Copies::begin_attempt(int number, const std::vector<Node>& nodes,
                                                     bool is_first_of_job) {
  attempt_ = number;
  is_attempt_on_ = true;
  const bool has_listed = is_enabled_ && first_fresh_listing_ != 0;
  stop_listing();
  if (!has_listed) return {};
  Plans plans = plan();
  if (const auto setback = find_setback(plans)) {
    const auto [from, to] = *setback;
    actions_.emplace_back(
        Say{strf("step {} is lost with its nodes, so the job goes back to {}", from,
                 to > 0 ? strf("step {}", to) : "its last checkpoint, or else to its start"),
            /*to_all_nodes=*/true});
    actions_.emplace_back(Record{"state_lost", number, {{"step", from}}});
  }
  for (auto& mark : marks_) mark.second = {number};
  line_up_.clear();
  for (const Node& node : nodes) line_up_.push_back(node.id);
  recovering_.clear();
  std::vector<runtime::Recovery> recoveries;
  for (auto& [key, plan] : plans) {
    runtime::Recovery& recovery = plan.recovery;
    // A new job may mean to go on from less than a node has kept of an earlier one.
    if (!is_first_of_job) marks_[key] = {number, plan.step(), plan.step()};
    if (is_first_of_job && plan.checkpoint_holders.contains(line_up_.at(0)))
      copy_checkpoint_if_lone(plan);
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
    folder = {.next_write = folder.next_write, .last_write = folder.last_write};
  }
  has_lost_a_part_ = false;
  needs_repair_ = is_recovering();
  return recoveries;
}

void Copies::save_from_copies(NodeId saver) {
  if (std::exchange(has_saved_from_copies_, true) || !members_.contains(saver)) return;
  for (const auto& [key, plan] : plan()) {
    const auto& snapshot = plan.recovery.snapshot;
    if (!snapshot || !plan.has_newer_snapshot()) continue;
    actions_.emplace_back(Say{strf("saving step {} on {}, from the copy", snapshot->step,
                                   printable(members_.at(saver).host))});
    writes_[++last_ticket_] = {saver, std::nullopt, {key, snapshot->step}};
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
  Member& member = members_.at(node);
  member = {member.host, member.endpoint, ++last_ticket_};
  tell(node, runtime::ListHoldings{member.listing});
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
