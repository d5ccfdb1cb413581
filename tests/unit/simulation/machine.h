#pragma once

#include <csignal>
#include <set>

#include "launcher/supervisor/messages.h"
#include "tests/support.h"

namespace dtrain::launch::simulation {

using namespace std::chrono_literals;
using Event = std::function<void()>;

/// Time and chance, and what has been seen to happen.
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

  void check(bool holds, const char* violation) {
    if (!holds) violations.insert(violation);
    if (!holds) trace(0, violation);
  }
  void trace(int machine, const std::string& text) const {
    if (is_traced) std::printf("%9.3f %2d %s\n", to_seconds(now - Time(1h)), machine, text.c_str());
  }

  test::Dice dice;
  Time now = Time(1h);
  std::set<std::string> seen;
  std::set<std::string> violations;
  bool is_traced = false;

 private:
  std::multimap<Time, Event> events_;
};

/// What outlives a reboot. Each number is a step.
struct Disk {
  std::string run_id;
  std::int64_t checkpoint = 0;
  std::int64_t copied_checkpoint = 0;
  std::int64_t metrics = 0;
  Time written_at;
};

/// A machine from its boot to its death, with its keeper and ranks.
struct Machine {
  struct Part {
    runtime::HeldPart held;
    bool is_own = true;
    Time since;
  };

  /// Runs `event` at that time, or as soon afterwards as the machine is not frozen.
  void at(Time time, Event event) {
    world.at(time, [this, event = std::move(event)]() mutable {
      if (is_dead) return;
      world.now < frozen_until ? at(frozen_until, std::move(event)) : event();
    });
  }
  void after(Duration delay, Event event) { at(world.now + delay, std::move(event)); }

  /// Calls `tick` at `deadline`, unless `set_for` shows that an earlier call is to come.
  void set_alarm(Time& set_for, Time deadline, Event tick) {
    if (deadline >= set_for) return;
    at(set_for = deadline, [this, &set_for, tick = std::move(tick)] {
      if (world.now < set_for) return;
      set_for = kNever;
      tick();
    });
  }

  bool is_in_touch() const { return !is_dead && world.now >= std::max(deaf_until, mute_until); }
  bool is_calm_for(Duration time) const {
    return !is_dead && world.now - time >= std::max({deaf_until, mute_until, frozen_until});
  }
  bool runs_ranks() const {
    return !is_dead && !living.empty() && world.now >= frozen_until && world.now < lease_ends_at;
  }

  void start_ranks(const Placement& place) {
    placement = place;
    is_stopping = false;
    ++starts;
    for (int rank = place.first_rank; rank < place.first_rank + ranks; ++rank) {
      living.insert(rank);
      if (world.dice.one_in(12)) fail_rank_in(world.within(60s), rank);
    }
  }

  void fail_rank_in(Duration delay, int rank) {
    end_rank_in(
        delay, rank,
        {.exit_code = 1, .stderr_tail = world.dice.one_in(2) ? "Connection closed by peer [" : ""});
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

  void report(const NodeReport& message) {
    after(0s, [this, message, to = uplinks] {
      if (to == uplinks) on_report(message);
    });
  }

  const Part* find(const runtime::SnapshotId& id, int rank) const {
    const auto found = std::ranges::find_if(shelf, [&](const Part& part) {
      return part.held.id == id && std::ranges::count(part.held.ranks, rank) > 0;
    });
    return found == shelf.end() || is_dead ? nullptr : &*found;
  }

  World& world;
  std::uint16_t number = 0;  ///< From 1, and also its port.
  int ranks = 1;
  std::shared_ptr<Disk> disk;
  std::function<void(const NodeReport&)> on_report = [](const auto&) {};
  int uplinks = 0;  ///< Counts the coordinators that it has left.

  bool is_dead = false;
  Time frozen_until;
  Time deaf_until;
  Time mute_until;

  Time granted_until;
  Time lease_ends_at;
  int coordinator = -1;  ///< That started its ranks.
  std::string instance;  ///< Of the job that they belong to.
  Placement placement{.attempt = -1};
  int starts = 0;
  bool is_stopping = false;
  std::set<int> living;

  std::map<std::int64_t, runtime::HeldPart> snapshots;  ///< Its own, by number.
  std::vector<Part> shelf;                              ///< What its real one holds.
};

}  // namespace dtrain::launch::simulation
