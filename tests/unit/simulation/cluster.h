#pragma once

#include <list>

#include "dtrain/overloaded.h"
#include "launcher/role/role.h"
#include "tests/unit/simulation/etcd.h"
#include "tests/unit/simulation/training.h"

namespace dtrain::launch::simulation {

using Basis = Authority::Basis;
inline constexpr Duration kLongestDelay = 5s;

class Coordinator;

/// What is on its way from one end of a connection to the other.
struct Direction {
  Time last;
  std::list<Event> arrivals;
};

/// All that the nodes of one schedule have in common.
struct Cluster {
  explicit Cluster(unsigned seed) : world(seed) {}

  LeaseTerms terms() const { return {options.timeouts.heartbeat}; }
  Basis basis() const { return options.membership.authority; }

  void carry(Machine& from, Machine& to, Direction& way, Event arrival) {
    const Duration delay = world.within(world.dice.one_in(200) ? kLongestDelay : 20ms);
    way.last =
        std::max({way.last, world.now + delay, from.mute_until, to.deaf_until, to.frozen_until});
    way.arrivals.push_back(std::move(arrival));
    to.at(way.last, [&way] {
      const Event next = std::move(way.arrivals.front());
      way.arrivals.pop_front();
      next();
    });
  }

  void renew_lease(Machine& machine, Time until, int first_attempt) {
    const bool is_given_up = machine.placement.attempt < first_attempt && !machine.living.empty();
    machine.granted_until = until;
    machine.lease_ends_at = is_given_up ? Time() : until;
    check_no_overlap(machine);
  }

  void check_no_overlap(const Machine& machine) {
    for (const Machine& other : machines) {
      const bool is_same = other.coordinator == machine.coordinator &&
                           other.placement.attempt == machine.placement.attempt;
      // A frozen machine runs again when it thaws, if its lease still holds then.
      const bool will_run = !other.is_dead && !other.living.empty() &&
                            std::max(world.now, other.frozen_until) < other.lease_ends_at;
      world.check(
          is_same || other.instance != machine.instance || !machine.runs_ranks() || !will_run,
          "two attempts at once");
    }
  }

  void obey(Machine& machine, const NodeCommand& command, int coordinator,
            const std::string& instance) {
    std::visit(Overloaded{[&](const StartRanks& start) {
                            world.check(start.placement.attempt > machine.placement.attempt ||
                                            machine.instance != instance,
                                        "an attempt's number again");
                            machine.coordinator = coordinator;
                            machine.instance = instance;
                            machine.lease_ends_at = machine.granted_until;
                            training.start(machine, start);
                            check_no_overlap(machine);
                          },
                          [&](const InspectRanks& order) {
                            machine.report(RanksInspected{order.attempt, order.depth});
                          },
                          [&](const StopRanks& stop) { machine.signal_ranks(stop.signal); },
                          [&](const KillRanks&) { machine.signal_ranks(SIGKILL); },
                          [&](const SnapshotCommand& order) { training.execute(machine, order); },
                          [&](const runtime::CopyCommand& order) {
                            training.state_of(machine).execute(order);
                          },
                          [](const auto&) {}},
               command);
  }

  World world;
  SupervisorOptions options;
  std::deque<Machine> machines;
  Training training{world, machines};
  EtcdServer etcd{world};
  std::vector<std::shared_ptr<Coordinator>> coordinators;
  std::vector<Verdict> verdicts;
  std::uint16_t owner_of_address = 1;
};

/// A TCP connection: in order in each direction, but as late as the network likes.
struct Connection {
  Machine& machine;
  std::function<void(const protocol::ToAgent&)> on_message;
  Event on_closed;
  Silence silence;  // the coordinator's
  NodeId id = 0;
  Direction up;
  Direction down;
  std::optional<protocol::Ping> last_ping;
  bool is_member = false;
  bool is_dropped = false;
};

}  // namespace dtrain::launch::simulation
