#pragma once

#include <unistd.h>

#include <deque>

#include "dtrain/text.h"
#include "runtime/storage/replicator.h"
#include "tests/unit/simulation/machine.h"

namespace dtrain::launch::simulation {

inline const fs::path kRunDir = "/simulated";
inline const fs::path kCheckpoints = kRunDir / "checkpoints";
inline const std::string kFolder = runtime::key_of_folder(kCheckpoints, kRunDir);

/// A machine's real snapshot store, replicator and shelf, over a false disk and network. The state
/// of a rank is only its snapshot's number, but that is really in the memory that it was lent.
class NodeState final : runtime::Mover {
 public:
  NodeState(Machine& machine, std::deque<NodeState>& all) : machine_(machine), all_(all) {
    replicator_.serve("", kRunDir);
  }

  void begin_attempt(const StartRanks& start) {
    slots_.clear();
    const int attempt = start.placement.attempt;
    replicator_.begin_attempt(
        {.number = attempt,
         .keeps_snapshots = start.keeps_snapshots,
         .run_dir = kRunDir,
         .id = strf("{}.{}.{}", machine_.coordinator, attempt, machine_.number)},
        start.recoveries);
  }

  void execute(const auto& command) {
    replicator_.execute(command);
    if (std::is_same_v<decltype(command), const runtime::CopyCommand&>) look_at_shelf();
  }
  void abandon_all() { replicator_.abandon_all(); }

  const runtime::channel::Opened& open(int rank, const runtime::channel::Home& home) {
    replicator_.store().on_request(
        rank, runtime::channel::Open{home, {rank, machine_.placement.world_size, machine_.ranks}});
    return opened_;
  }

  bool has_free_slots() {
    return std::ranges::none_of(machine_.living, [this](int rank) { return slots_[rank].empty(); });
  }

  void take_snapshot(std::int64_t number, std::int64_t step) {
    for (const int rank : machine_.living) {
      const runtime::channel::SlotLent lent = slots_[rank].back();
      slots_[rank].pop_back();
      std::ignore = ::pwrite(descriptor_of(lent.path), &number, sizeof number, 0);
      replicator_.store().on_request(
          rank,
          runtime::channel::SlotFilled{
              .info = {step}, .is_for_disk = step % 8 == 0, .slot = lent.slot, .number = number});
    }
  }

  void check_holds(const fs::path& memory, std::int64_t number) const {
    std::int64_t found = 0;
    std::ignore = ::pread(descriptor_of(memory), &found, sizeof found, 0);
    world_.check(found == number, "a snapshot's memory is used again while it is needed");
  }

  void check_intact(const runtime::SnapshotId& id, int rank) const {
    const runtime::SnapshotPart part = shelf->find(id, rank).value();
    if (part.is_own) check_holds(part.files.at(rank).begin()->second->path(), id.number);
  }

  void write(std::int64_t Disk::* place, std::int64_t step) {
    (*machine_.disk).*place = step;
    machine_.disk->written_at = world_.now;
  }

 private:
  static int descriptor_of(const fs::path& memory) { return std::stoi(memory.filename()); }

  void on_reply(int rank, const runtime::channel::Reply& reply) {
    if (const auto* const lent = std::get_if<runtime::channel::SlotLent>(&reply))
      slots_[rank].push_back(*lent);
    if (const auto* const opened = std::get_if<runtime::channel::Opened>(&reply)) opened_ = *opened;
  }

  /// The checks need to know since when each part has been there.
  void look_at_shelf() {
    std::vector<Machine::Part> now;
    for (const runtime::HeldPart& part : shelf->list_parts()) {
      const Machine::Part* const known = machine_.find(part.id, part.ranks[0]);
      const bool is_same = known != nullptr && known->held.has_shared == part.has_shared;
      now.push_back(
          is_same ? *known
                  : Machine::Part{part, shelf->find(part.id, part.ranks[0])->is_own, world_.now});
    }
    machine_.shelf = std::move(now);
  }

  void serve(runtime::SaveRoute& /*route*/, const ListeningAddress& /*address*/,
             const fs::path& /*folder*/) override {}
  runtime::ServerEndpoint serve(const std::string& /*address*/) override {
    return {{"", machine_.number}};
  }

  void save(runtime::SaveRoute& route, const runtime::SaveRequest& request, std::stop_token stop,
            Then<runtime::SaveResult> then) override {
    machine_.after(world_.within(3s), [=, this, is_home = route.is_home, step = request.info.step] {
      if (stop.stop_requested()) return then({});
      if (world_.dice.one_in(20)) return then({false, "full"});
      if (is_home) write(&Disk::checkpoint, step);
      if (is_home) world_.seen.insert("saved");
      then({true});
    });
  }

  void list(Then<std::vector<runtime::HeldCheckpoint>> then) override {
    std::vector<runtime::HeldCheckpoint> found;
    for (const std::int64_t step : {machine_.disk->checkpoint, machine_.disk->copied_checkpoint}) {
      if (step > 0) found.push_back({kFolder, step});
    }
    then(found);
  }

  void copy(const runtime::CopyCommand& order, const runtime::SnapshotPart& part,
            std::stop_token stop, Then<runtime::CopyEnded> then) override {
    if (const auto* const copy = std::get_if<runtime::CopySnapshot>(&order)) {
      if (copy->rank) world_.seen.insert("repaired");
      world_.check(part.has_shared || !copy->with_shared, "a part is asked for what it lacks");
      NodeState& other = all_.at(copy->to.port - 1U);
      transfer(other.machine_, stop, then, [this, &other, part, with_shared = copy->with_shared] {
        check_intact(part.id, part.files.begin()->first);
        other.keep_copy(part, with_shared);
      });
    } else if (const auto* const fetch = std::get_if<runtime::CopyCheckpoint>(&order)) {
      transfer(all_.at(fetch->from.port - 1U).machine_, stop, then,
               [this, step = fetch->checkpoint.step] { write(&Disk::copied_checkpoint, step); });
    } else {
      then({});
    }
  }

  void keep_copy(runtime::SnapshotPart part, bool with_shared) {
    part.is_own = false;
    part.has_shared = with_shared;
    shelf->put(part);
    look_at_shelf();
  }

  /// As TCP does, it outlasts a short cut.
  void transfer(Machine& other, const std::stop_token& stop, const Then<runtime::CopyEnded>& then,
                const Event& arrive) {
    machine_.after(world_.within(2s), [=, this, &other] {
      if (stop.stop_requested()) return then({});
      const bool is_held_up = !machine_.is_calm_for(0s) || !other.is_calm_for(0s);
      if (is_held_up && !other.is_dead) return transfer(other, stop, then, arrive);
      if (!other.is_dead) arrive();
      then({0, other.is_dead ? "gone" : "", to_seconds(world_.within(4s))});
    });
  }

  Machine& machine_;
  World& world_ = machine_.world;
  std::deque<NodeState>& all_;
  std::map<int, std::vector<runtime::channel::SlotLent>> slots_;  // that each rank has been lent
  runtime::channel::Opened opened_;
  runtime::Replicator replicator_{
      *this,
      {std::bind_front(&NodeState::on_reply, this), std::bind_front(&Machine::report, &machine_)},
      std::bind_front(&Machine::report, &machine_)};
};

}  // namespace dtrain::launch::simulation
