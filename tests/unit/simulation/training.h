#pragma once

#include <deque>

#include "dtrain/overloaded.h"
#include "dtrain/text.h"
#include "tests/unit/simulation/machine.h"

namespace dtrain::launch::simulation {

/// Stands in for the ranks' state, of which it knows only the steps, and for the nodes' snapshot
/// stores and replicators. What they do is up to the real Commits and Copies.
class Training {
 public:
  Training(World& world, std::deque<Machine>& machines) : world_(world), machines_(machines) {}

  /// The step that these ranks are to go on from, unless they have their snapshots.
  static std::int64_t planned_step(const Machine& home, const StartRanks& start) {
    std::int64_t step = home.disk->checkpoint;
    for (const auto& [folder, snapshot, checkpoint] : start.recoveries)
      step = std::max({step, snapshot ? snapshot->step : 0, checkpoint ? checkpoint->step : 0});
    return step;
  }

  /// The latest step that those machines have held whole since `before`.
  std::int64_t best_step(const std::vector<const Machine*>& holders, Time before) const {
    std::int64_t best = 0;
    std::map<std::int64_t, std::set<int>> ranks;
    std::map<std::int64_t, runtime::HeldPart> with_shared;
    for (const Machine* holder : holders) {
      if (holder->disk->written_at <= before)
        best = std::max({best, holder->disk->checkpoint, holder->disk->copied_checkpoint});
      for (const auto& [part, is_own, since] : holder->shelf) {
        if (since > before || void_.contains(part.id.number)) continue;
        ranks[part.id.number].insert(part.ranks.begin(), part.ranks.end());
        if (part.has_shared) with_shared[part.id.number] = part;
      }
    }
    for (const auto& [number, part] : with_shared) {
      if (std::ssize(ranks[number]) == part.world_size) best = std::max(best, part.step);
    }
    return best;
  }

  /// An attempt that begins there cuts the metrics, so the later snapshots are no longer sound.
  void void_after(std::int64_t step, const std::string& instance) {
    for (const auto& [number, taken] : taken_) {
      if (taken.instance == instance && taken.step > step) void_.insert(number);
    }
  }
  bool is_void(std::int64_t number) const { return void_.contains(number); }

  /// A coordinator knows only of what it has voided itself, or has been told of.
  bool takes_void_snapshot(const StartRanks& start, int last_attempt_known) const {
    if (start.recoveries.empty()) return false;
    const auto& [folder, snapshot, checkpoint] = start.recoveries[0];
    return snapshot && (!checkpoint || snapshot->step > checkpoint->step) &&
           is_void(snapshot->id.number) &&
           taken_.at(snapshot->id.number).attempt < last_attempt_known;
  }

  void start(Machine& machine, const StartRanks& start) {
    if (!start.keeps_snapshots) machine.committed.reset();
    machine.start_ranks(start.placement);
    if (start.placement.node_rank != 0) return;
    // Imports can take long, and until the ranks have restored nothing new is copied.
    machine.after(
        world_.within(world_.dice.one_in(3) ? 60s : 3s),
        [this, &machine, start, starts = machine.starts] { restore(machine, start, starts); });
  }

  void execute(Machine& machine, const SnapshotCommand& command) {
    if (const auto* const commit = std::get_if<runtime::CommitSnapshot>(&command)) {
      world_.check(parts_taken_[commit->id.number] == machine.placement.node_count,
                   "an incomplete commit");
      machine.committed = machine.snapshots.at(commit->id.number);
    } else if (const auto* const save = std::get_if<runtime::SaveSnapshot>(&command)) {
      const runtime::HeldPart part = machine.snapshots.at(save->id.number);
      later(machine, 3s, [this, &machine, part, ticket = save->ticket] {
        const bool is_saved = !world_.dice.one_in(20);
        const bool is_home = is_saved && part.ranks[0] == 0;
        if (is_home) write(machine, &Disk::checkpoint, part.step);
        if (is_home) world_.seen.insert("saved");
        machine.report(SnapshotReport(runtime::SaveEnded{ticket, is_saved, is_saved ? "" : "full",
                                                         is_home ? "checkpoints" : "", is_home}));
      });
    }
  }

  void execute(Machine& machine, const runtime::CopyCommand& command) {
    using namespace runtime;
    const auto drop = [&](const auto& matches) {
      std::erase_if(machine.shelf,
                    [&](const Machine::Part& part) { return matches(part.held.id); });
    };
    std::visit(
        Overloaded{[&](const ListHoldings& order) { list(machine, order.ticket); },
                   [&](const CopySnapshot& order) { copy(machine, order); },
                   [&](const CopyCheckpoint& order) { fetch(machine, order); },
                   [&](const DropOlderCopies& keep) {
                     drop([&](const auto& id) { return keep.covers(id); });
                   },
                   [&](const DropCopy& one) { drop([&](const auto& id) { return id == one.id; }); },
                   [&](const SaveFromCopies& order) {
                     machine.report(CopyReport(CopyEnded{order.ticket}));
                   }},
        command);
  }

 private:
  struct Taken {
    std::string instance;
    int attempt = 0;
    std::int64_t step = 0;
  };

  static constexpr std::int64_t kLastStep = 40;
  static constexpr const char* kFolder = "folder";

  Machine& at(const runtime::CopyEndpoint& endpoint) { return machines_.at(endpoint.port - 1U); }

  /// Work that is given up when the machine loses its coordinator.
  void later(Machine& machine, Duration longest, Event work) {
    machine.after(world_.within(longest),
                  [&machine, work = std::move(work), uplinks = machine.uplinks] {
                    if (uplinks == machine.uplinks) work();
                  });
  }

  void write(Machine& machine, std::int64_t Disk::* place, std::int64_t step) {
    (*machine.disk).*place = step;
    machine.disk->written_at = world_.now;
  }

  /// Empty unless every rank of the home's attempt runs.
  std::vector<Machine*> peers_of(const Machine& home) {
    std::vector<Machine*> peers;
    for (Machine& one : machines_) {
      if (one.coordinator == home.coordinator && one.placement.attempt == home.placement.attempt &&
          one.runs_ranks() && one.is_in_touch() && !one.is_stopping &&
          std::ssize(one.living) == one.ranks)
        peers.push_back(&one);
    }
    return std::ssize(peers) == home.placement.node_count ? peers : std::vector<Machine*>();
  }

  void restore(Machine& home, const StartRanks& start, int starts) {
    if (starts != home.starts || home.living.empty()) return;
    if (peers_of(home).empty())
      return home.after(1s, [this, &home, start, starts] { restore(home, start, starts); });
    const std::int64_t step = home.committed ? home.committed->step : planned_step(home, start);
    if (!home.committed && !bring_home(home, start, step)) return home.fail_rank_in(0s, 0);
    world_.trace(home.number, strf("restores step {}", step));
    world_.check(home.disk->metrics >= step, "a hole in the metrics");
    home.disk->metrics = step;
    train(home, starts, step + 1,
          home.committed ? home.committed->id.series : strf("{}-{}", kFolder, ++numbers_));
  }

  bool bring_home(Machine& home, const StartRanks& start, std::int64_t step) {
    if (step == home.disk->checkpoint) return step > 0 || start.known_checkpoints.empty();
    const auto& [folder, snapshot, checkpoint] = start.recoveries.at(0);
    if (checkpoint && checkpoint->step == step) {
      const Machine& source = at(checkpoint->node);
      if (!source.is_in_touch()) return false;
      home.disk->metrics = source.disk->checkpoint == step ? source.disk->metrics : step;
      write(home, &Disk::checkpoint, step);
      return true;
    }
    for (const auto& source : snapshot.value().sources) {
      const Machine::Part* const part = at(source.node).find(snapshot->id, source.ranks[0]);
      world_.check(part != nullptr || at(source.node).is_dead ||
                       at(source.node).coordinator > home.coordinator,
                   "a part is dropped while it is needed");
      if (part == nullptr || !at(source.node).is_in_touch()) return false;
      // A void snapshot is taken only to save the run, and may lack some lines.
      const bool is_in_file = part->is_own && !is_void(snapshot->id.number);
      if (source.ranks[0] == 0)
        home.disk->metrics = is_in_file ? at(source.node).disk->metrics : step;
    }
    world_.seen.insert("recovered");
    return true;
  }

  void train(Machine& home, int starts, std::int64_t step, const std::string& series) {
    home.after(2s, [this, &home, starts, step, series] {
      if (starts != home.starts || home.living.empty()) return;
      const std::vector<Machine*> peers = peers_of(home);
      if (peers.empty()) return train(home, starts, step, series);
      if (step <= kLastStep)
        taken_[++numbers_] = {home.instance, home.placement.attempt, home.disk->metrics = step};
      for (Machine* peer : peers) {
        if (step <= kLastStep) take_snapshot(*peer, {series, numbers_}, step);
        for (const int rank : step > kLastStep ? peer->living : std::set<int>())
          peer->end_rank_in(0s, rank, {});
      }
      if (step <= kLastStep) train(home, starts, step + 1, series);
    });
  }

  void take_snapshot(Machine& machine, const runtime::SnapshotId& id, std::int64_t step) {
    const Placement& place = machine.placement;
    ++parts_taken_[id.number];
    machine.snapshots[id.number] = {
        id,  place.attempt, step, place.world_size, {machine.living.begin(), machine.living.end()},
        true};
    machine.report(SnapshotReport(runtime::SnapshotReady{place.attempt, id, step, machine.ranks,
                                                         place.world_size, step % 8 == 0}));
  }

  void put(Machine& machine, const runtime::HeldPart& part, bool is_own) {
    const Machine::Part* const same = machine.find(part.id, part.ranks[0]);
    if (same != nullptr && (same->held.has_shared || !part.has_shared)) return;
    if (same != nullptr) machine.shelf.erase(machine.shelf.begin() + (same - machine.shelf.data()));
    machine.shelf.push_back({part, is_own, world_.now});
  }

  void list(Machine& machine, std::int64_t ticket) {
    if (machine.committed) put(machine, *machine.committed, /*is_own=*/true);
    runtime::Holdings holdings{ticket, {"", machine.number}};
    for (const Machine::Part& part : machine.shelf) holdings.parts.push_back(part.held);
    for (const std::int64_t step : {machine.disk->checkpoint, machine.disk->copied_checkpoint}) {
      if (step > 0) holdings.checkpoints.push_back({kFolder, step});
    }
    machine.report(runtime::CopyReport(holdings));
  }

  /// As TCP does, it outlasts a short cut.
  void transfer(Machine& machine, Machine& other, std::int64_t ticket, const Event& arrive) {
    later(machine, 2s, [this, &machine, &other, ticket, arrive] {
      const bool is_held_up = !machine.is_calm_for(0s) || !other.is_calm_for(0s);
      if (is_held_up && !other.is_dead) return transfer(machine, other, ticket, arrive);
      if (!other.is_dead) arrive();
      machine.report(runtime::CopyReport(
          runtime::CopyEnded{ticket, other.is_dead ? "gone" : "", to_seconds(world_.within(4s))}));
    });
  }

  void copy(Machine& machine, const runtime::CopySnapshot& order) {
    if (!order.rank) put(machine, machine.snapshots.at(order.id.number), /*is_own=*/true);
    const int rank = order.rank.value_or(machine.placement.first_rank);
    if (order.rank) world_.seen.insert("repaired");
    transfer(machine, at(order.to), order.ticket, [this, &machine, order, rank] {
      const Machine::Part* const found = machine.find(order.id, rank);
      if (found == nullptr) return;
      runtime::HeldPart part = found->held;
      world_.check(part.has_shared || !order.with_shared, "a part is asked for what it lacks");
      part.has_shared = order.with_shared;
      put(at(order.to), part, /*is_own=*/false);
    });
  }

  void fetch(Machine& machine, const runtime::CopyCheckpoint& order) {
    transfer(machine, at(order.from), order.ticket, [this, &machine, order] {
      write(machine, &Disk::copied_checkpoint, order.checkpoint.step);
    });
  }

  World& world_;
  std::deque<Machine>& machines_;
  std::int64_t numbers_ = 0;
  std::map<std::int64_t, Taken> taken_;  // by number
  std::map<std::int64_t, int> parts_taken_;
  std::set<std::int64_t> void_;
};

}  // namespace dtrain::launch::simulation
