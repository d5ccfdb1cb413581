#pragma once

#include "tests/unit/simulation/node_state.h"

namespace dtrain::launch::simulation {

/// Stands in for the ranks, which take a snapshot at each step, and restore as real ones choose to.
class Training {
 public:
  Training(World& world, std::deque<Machine>& machines) : world_(world), machines_(machines) {}

  NodeState& state_of(const Machine& machine) {
    while (states_.size() < machines_.size())
      states_.emplace_back(machines_[states_.size()], states_);
    return states_.at(machine.number - 1U);
  }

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
        if (since > before || void_.contains(part.id.number) || given_up_.contains(part.id.number))
          continue;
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
  /// A start of the job has given way to another, which may use its snapshots but need not.
  void give_up(const std::string& instance) {
    for (const auto& [number, taken] : taken_) {
      if (taken.instance == instance) given_up_.insert(number);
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
    state_of(machine).begin_attempt(start);
    machine.start_ranks(start.placement);
    if (start.placement.node_rank != 0) return;
    // Imports can take long, and until the ranks have restored nothing new is copied.
    machine.after(
        world_.within(world_.dice.one_in(3) ? 60s : 3s),
        [this, &machine, start, starts = machine.starts] { restore(machine, start, starts); });
  }

  void execute(Machine& machine, const SnapshotCommand& command) {
    if (const auto* const commit = std::get_if<runtime::CommitSnapshot>(&command))
      world_.check(parts_taken_[commit->id.number] == machine.placement.node_count,
                   "an incomplete commit");
    state_of(machine).execute(command);
  }

 private:
  struct Taken {
    std::string instance;
    int attempt = 0;
    std::int64_t step = 0;
  };

  static constexpr std::int64_t kLastStep = 40;

  Machine& at(const runtime::CopyEndpoint& endpoint) { return machines_.at(endpoint.port - 1U); }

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
    const runtime::channel::Opened opened = state_of(home).open(0, {kCheckpoints});
    const bool is_in_memory = open_on_all(home, opened);
    StartRanks offered{.known_checkpoints = start.known_checkpoints};
    if (opened.recovery) offered.recoveries = {opened.recovery->recovery};
    const std::int64_t step =
        is_in_memory ? opened.committed->info.step : planned_step(home, offered);
    if (!is_in_memory && !bring_home(home, offered, step)) return home.fail_rank_in(0s, 0);
    world_.trace(home.number, strf("restores step {}", step));
    world_.check(home.disk->metrics >= step, "a hole in the metrics");
    world_.check(step >= planned_step(home, start),
                 "the ranks do not get the state that was planned");
    home.disk->metrics = step;
    train(home, starts, step + 1, opened.home.series);
  }

  /// Returns whether every rank finds the same snapshot on its own node.
  bool open_on_all(Machine& home, const runtime::channel::Opened& first) {
    bool is_everywhere = first.committed.has_value();
    for (Machine* peer : peers_of(home)) {
      for (const int rank : peer->living) {
        const auto& own = (rank == 0 ? first : state_of(*peer).open(rank, first.home)).committed;
        is_everywhere = is_everywhere && own && own->number == first.committed->number;
        if (own)
          state_of(*peer).check_holds(own->files.at(runtime::FileName{rank}.id()), own->number);
      }
    }
    if (is_everywhere) world_.seen.insert("kept");
    return is_everywhere;
  }

  bool bring_home(Machine& home, const StartRanks& start, std::int64_t step) {
    if (step == home.disk->checkpoint) return step > 0 || start.known_checkpoints.empty();
    const auto& [folder, snapshot, checkpoint] = start.recoveries.at(0);
    if (checkpoint && checkpoint->step == step) {
      const Machine& source = at(checkpoint->node);
      if (!source.is_in_touch()) return false;
      home.disk->metrics = source.disk->checkpoint == step ? source.disk->metrics : step;
      state_of(home).write(&Disk::checkpoint, step);
      return true;
    }
    for (const auto& source : snapshot.value().sources) {
      const Machine::Part* const part = at(source.node).find(snapshot->id, source.ranks[0]);
      world_.check(part != nullptr || at(source.node).is_dead ||
                       at(source.node).coordinator > home.coordinator,
                   "a part is dropped while it is needed");
      if (part == nullptr || !at(source.node).is_in_touch()) return false;
      state_of(at(source.node)).check_intact(snapshot->id, source.ranks[0]);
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
      const auto has_room = [this](Machine* one) { return state_of(*one).has_free_slots(); };
      if (peers.empty() || !std::ranges::all_of(peers, has_room))
        return train(home, starts, step, series);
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
    state_of(machine).take_snapshot(id.number, step);
  }

  World& world_;
  std::deque<Machine>& machines_;
  std::deque<NodeState> states_;
  std::int64_t numbers_ = 0;
  std::map<std::int64_t, Taken> taken_;  // by number
  std::map<std::int64_t, int> parts_taken_;
  std::set<std::int64_t> void_;
  std::set<std::int64_t> given_up_;
};

}  // namespace dtrain::launch::simulation
