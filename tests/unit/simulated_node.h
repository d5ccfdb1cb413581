#pragma once

#include <csignal>
#include <set>

#include "dtrain/overloaded.h"
#include "launcher/supervisor/messages.h"
#include "tests/support.h"

namespace dtrain::launch::simulation {

using namespace std::chrono_literals;
using Event = std::function<void()>;

/// Time and chance.
class World {
 public:
  explicit World(unsigned seed) : dice(seed) {}

  int up_to(int most) { return static_cast<int>(dice.below(static_cast<std::size_t>(most) + 1)); }
  Duration within(Duration longest) { return longest * up_to(1000) / 1000; }
  void at(Time time, Event event) { events_.emplace(std::max(time, now), std::move(event)); }

  /// Returns false if nothing is left to happen.
  bool step() {
    if (events_.empty()) return false;
    auto next = events_.extract(events_.begin());
    now = next.key();
    next.mapped()();
    return true;
  }

  test::Dice dice;
  Time now = Time(1h);

 private:
  std::multimap<Time, Event> events_;
};

/// A machine with its agent, keeper and ranks, which fail, linger and copy their state at random.
struct Machine {
  /// Runs `event` at that time, or as soon afterwards as the machine is not frozen.
  void at(Time time, Event event) {
    world.at(time, [this, event = std::move(event)]() mutable {
      if (is_dead) return;
      world.now < frozen_until ? at(frozen_until, std::move(event)) : event();
    });
  }
  void after(Duration delay, Event event) { at(world.now + delay, std::move(event)); }

  bool runs_ranks() const {
    return !is_dead && !living.empty() && world.now >= frozen_until && world.now < lease_ends_at;
  }

  void start_ranks(const StartRanks& start) {
    const Placement& place = start.placement;
    placement = place;
    is_stopping = false;
    take_snapshots(++starts, 1);
    for (int rank = place.first_rank; rank < place.first_rank + ranks; ++rank) {
      living.insert(rank);
      RankEnd end{.exit_code = world.dice.one_in(10) ? 1 : 0};
      if (world.dice.one_in(2)) end.stderr_tail = "Connection closed by peer [";
      end_rank_in(end.succeeded() ? 25s + world.within(5s) : world.within(25s), rank, end);
    }
  }

  void signal_ranks(int signal) {
    is_stopping = true;
    if (living.empty()) report(NodeQuiet{placement.attempt});
    for (const int rank : living) {
      if (signal == SIGKILL || !world.dice.one_in(4))
        end_rank_in(world.within(signal == SIGKILL ? 50ms : 3s), rank, {.signal = signal});
    }
  }

  void end_rank_in(Duration delay, int rank, const RankEnd& end) {
    after(delay, [this, start = starts, rank, end] {
      if (start != starts || living.erase(rank) == 0) return;
      report(RankEnded{placement.attempt, rank, end});
      if (is_stopping && living.empty()) report(NodeQuiet{placement.attempt});
    });
  }

  // Ranks that live copy their state every few seconds, and now and then want it on the disk.
  void take_snapshots(int start, std::int64_t step) {
    after(4s, [this, start, step] {
      if (start != starts || std::ssize(living) < ranks) return;
      runtime::HeldPart part{{"series", (1000 * placement.attempt) + step},
                             placement.attempt,
                             step,
                             placement.world_size,
                             {living.begin(), living.end()},
                             true};
      report(SnapshotReport(runtime::SnapshotReady{placement.attempt, part.id, step, ranks,
                                                   placement.world_size, step % 3 == 0}));
      snapshots[part.id.number] = std::move(part);
      take_snapshots(start, step + 1);
    });
  }

  bool holds(const runtime::SnapshotId& id, int rank) const {
    return std::ranges::any_of(shelf, [&](const runtime::HeldPart& part) {
      return part.id == id && std::ranges::count(part.ranks, rank) > 0;
    });
  }

  World& world;
  std::uint16_t number = 0;  ///< From 1, and also its port for copies.
  int ranks = 1;
  std::function<void(const NodeReport&)> report;

  bool is_dead = false;
  Time frozen_until;
  Time deaf_until;
  Time mute_until;

  Time lease_ends_at;
  int coordinator = -1;  ///< That started its ranks.
  Placement placement{.attempt = -1};
  int starts = 0;
  bool is_stopping = false;
  std::set<int> living;
  std::map<std::int64_t, runtime::HeldPart> snapshots;
  std::vector<runtime::HeldPart> shelf;
};

}  // namespace dtrain::launch::simulation
