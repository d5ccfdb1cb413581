// The real Supervisor, member::Core and leases, on machines that die and freeze, and on a network
// that delays and splits. The coordinator is the only one, is replaced at its address, or is
// elected.
#include <deque>

#include "dtrain/text.h"
#include "launcher/job/member_core.h"
#include "launcher/supervisor/supervisor.h"
#include "tests/unit/simulated_node.h"

namespace dtrain::launch::simulation {
namespace {

using Basis = Authority::Basis;

struct Coordinator;

/// A TCP connection: in order in each direction, but as late as the network likes.
struct Connection {
  NodeId id;
  Machine& machine;
  Coordinator& coordinator;
  member::Core core;
  Silence silence;  // the coordinator's
  Time last_up;
  Time last_down;
  Time tick_at = kNever;
  std::optional<protocol::Ping> last_ping;
  bool is_member = false;
  bool is_dropped = false;
};

struct Coordinator {
  Coordinator(int own_number, Machine& own_machine, const SupervisorOptions& options, Time now,
              Authority own_authority)
      : number(own_number),
        machine(own_machine),
        supervisor(options, now),
        authority(std::move(own_authority)) {}

  int number;
  Machine& machine;
  Supervisor supervisor;
  Authority authority;
  Time tick_at = kNever;
  bool has_ended = false;
};

struct Outcome {
  std::vector<Verdict> verdicts;
  std::set<std::string> seen;
  std::set<std::string> violations;
};

class Simulation {
 public:
  explicit Simulation(unsigned seed) : world_(seed), basis_(static_cast<Basis>(seed % 3)) {
    const int min = 1 + world_.up_to(2);
    options_ = {
        .membership = {.min_nodes = min,
                       .max_nodes = min + world_.up_to(2),
                       .nodes_can_return = basis_ != Basis::kSoleCoordinator || dice().one_in(2),
                       .join_timeout = 50s,
                       .authority = basis_},
        .max_restarts = world_.up_to(3),
        .timeouts = {.grace = world_.within(8s), .heartbeat = dice().one_in(2) ? 10s : 30s},
        .keeps_copies = true,
        .may_be_taken_over = basis_ != Basis::kSoleCoordinator};
    const int count = options_.membership.max_nodes + (dice().one_in(4) ? world_.up_to(2) : 0);
    can_go_on_alone_ = count > min || min == 1;
    for (int i = 0; i < count; ++i) {
      Machine& machine = add_machine();
      const Duration late = world_.within(i == 0 ? 0s : dice().one_in(5) ? 40s : 1s);
      machine.after(
          late, [this, &machine, i] { i == 0 ? coordinate(machine, {}) : seek(machine, {}, 50); });
      const bool may_suffer = i > 0 || basis_ != Basis::kSoleCoordinator;
      while (may_suffer && dice().one_in(i == 0 ? 2 : 3))
        world_.at(world_.now + world_.within(60s), [this, &machine] { suffer(machine); });
    }
    if (dice().one_in(8)) world_.at(world_.now + world_.within(60s), [this] { suspend_all(); });
    while (dice().one_in(8)) {
      machines_[0].after(1s + world_.within(60s), [this] {
        tell(coordinators_[0], [this](Supervisor& it) { it.on_interrupt(SIGINT, world_.now); });
      });
    }
  }

  Outcome run() {
    for (int step = 0; world_.step(); ++step) {
      if (step == 1'000'000) return {.violations = {"it never ends"}};
    }
    for (const Machine& machine : machines_)
      check(machine.is_dead || machine.living.empty(), "a survivor");
    check(basis_ != Basis::kSoleCoordinator || outcome_.verdicts.size() == 1, "not one verdict");
    for (const Verdict& verdict : outcome_.verdicts) {
      check(verdict.restarts <= options_.max_restarts, "too many restarts");
      check((verdict.exit_code == 0) == (verdict.status == Verdict::Status::kSucceeded),
            "a wrong status");
      outcome_.seen.insert(verdict.failure ? name_of(verdict.failure->kind)
                                           : name_of(verdict.status));
    }
    return outcome_;
  }

 private:
  test::Dice& dice() { return world_.dice; }
  LeaseTerms terms() const { return {options_.timeouts.heartbeat}; }
  void check(bool holds, const char* violation) {
    if (!holds) outcome_.violations.insert(violation);
  }

  Machine& add_machine() {
    const auto number = static_cast<std::uint16_t>(machines_.size() + 1);
    return machines_.emplace_back(Machine{world_, number, 1 + world_.up_to(2), [](const auto&) {}});
  }

  // Faults

  void suffer(Machine& machine) {
    const Time healed = world_.now + world_.within(dice().one_in(2) ? 8s : 100s);
    const int fault = world_.up_to(5);
    if (fault == 0) kill(machine);
    if (fault == 1 && connection_of_.contains(&machine)) {
      machine.after(0s, [this, &machine] {
        tell(*connection_of_.at(&machine),
             [this](member::Core& it) { it.on_interrupt(SIGTERM, world_.now); });
      });
    }
    if (fault == 2 || fault == 3) machine.mute_until = healed;
    if (fault == 2 || fault == 4) machine.deaf_until = healed;
    if (fault == 5) machine.frozen_until = std::max(machine.frozen_until, healed);
    // An address may pass to a replacement while the old coordinator lives, but then nothing short
    // of an election could keep that one from going on with spares of its own.
    const bool is_replaced = fault == 0 || (fault != 1 && !can_go_on_alone_ && dice().one_in(2));
    if (basis_ != Basis::kLoyalty || !is_replaced || coordinators_.empty() ||
        &coordinators_.back().machine != &machine)
      return;
    if (!replaced_.insert(&machine).second) return;
    Machine& replacement = add_machine();
    replacement.after(world_.within(20s), [this, &replacement] { coordinate(replacement, {}); });
  }

  void kill(Machine& machine) {
    machine.is_dead = true;
    for (Connection& link : links_) {
      if (&link.machine == &machine) send_up(link, [this, &link] { drop(link); });
      if (&link.coordinator.machine == &machine) hang_up(link);
    }
  }

  void suspend_all() {
    const Time end = world_.now + world_.within(200s);
    for (Machine& machine : machines_)
      machine.frozen_until = std::max(machine.frozen_until, end + world_.within(100ms));
  }

  // The network

  void carry(Machine& from, Machine& to, Time& last, Event arrival) {
    const Time ready = std::max({world_.now + world_.within(dice().one_in(50) ? 5s : 20ms),
                                 from.mute_until, to.deaf_until});
    last = std::max(last, &from == &to ? world_.now : ready);
    to.at(last = std::max(last, to.frozen_until), std::move(arrival));
  }

  void send_up(Connection& link, Event arrival) {
    carry(link.machine, link.coordinator.machine, link.last_up,
          [&link, arrival = std::move(arrival)] {
            if (!link.is_dropped) arrival();
          });
  }

  void send_down(Connection& link, const protocol::ToAgent& message) {
    if (link.is_dropped) return;
    carry(link.coordinator.machine, link.machine, link.last_down, [this, &link, message] {
      tell(link, [&](member::Core& it) {
        check(it.on_message(message, world_.now), "a message out of turn");
      });
    });
  }

  void hang_up(Connection& link) {
    if (std::exchange(link.is_dropped, true)) return;
    carry(link.coordinator.machine, link.machine, link.last_down, [this, &link] {
      tell(link, [this](member::Core& it) { it.on_closed("", /*is_final=*/false, world_.now); });
    });
  }

  // A member's driver

  void seek(Machine& machine, std::optional<protocol::Handover> handover, int seconds_left) {
    const bool is_in_touch = world_.now >= std::max(machine.deaf_until, machine.mute_until);
    if (basis_ == Basis::kElection && is_in_touch && world_.now >= election_ends_at_ &&
        !has_verdict_)
      return coordinate(machine, handover);
    Coordinator* const found = coordinators_.empty() ? nullptr : &coordinators_.back();
    if (is_in_touch && found != nullptr && !found->machine.is_dead && !found->has_ended)
      return connect(machine, *found, handover);
    if (handover) handover->succession.seconds_since_heard += 1;
    if (seconds_left > 0)
      machine.after(1s, [=, this, &machine] { seek(machine, handover, seconds_left - 1); });
  }

  void connect(Machine& machine, Coordinator& coordinator,
               const std::optional<protocol::Handover>& handover) {
    const member::Core core(
        {{.ranks = machine.ranks, .handover = handover}, "", terms().timeout, false, world_.now});
    Connection& link =
        links_.emplace_back(Connection{static_cast<NodeId>(links_.size()), machine, coordinator,
                                       core, Silence(terms().timeout, world_.now)});
    connection_of_[&machine] = &link;
    tell(link, [this](member::Core& it) { it.on_connected("", world_.now); });
  }

  void tell(Connection& link, const std::function<void(member::Core&)>& event) {
    event(link.core);
    for (const member::Action& action : link.core.take_actions()) perform(link, action);
    if (link.core.deadline() >= link.tick_at) return;
    link.machine.at(link.tick_at = link.core.deadline(), [this, &link] {
      if (world_.now < link.tick_at) return;
      link.tick_at = kNever;
      tell(link, [this](member::Core& it) { it.on_tick(world_.now); });
    });
  }

  void perform(Connection& link, const member::Action& action) {
    Machine& machine = link.machine;
    const auto leave = [&] {
      machine.living.clear();
      send_up(link, [this, &link] { drop(link); });
    };
    std::visit(Overloaded{[&](const protocol::ToCoordinator& message) {
                            send_up(link, [this, &link, message] { receive(link, message); });
                          },
                          [&](const member::Join&) {
                            machine.report = [this, &link](const NodeReport& report) {
                              link.machine.after(0s, [this, &link, report] {
                                tell(link, [&](member::Core& it) { it.on_report(report); });
                              });
                            };
                          },
                          [&](const NodeCommand& command) { obey(link, command); },
                          [&](const member::RunUntil& lease) {
                            machine.lease_ends_at =
                                machine.placement.attempt < lease.first_attempt &&
                                        !machine.living.empty()
                                    ? Time()
                                    : lease.deadline;
                            granted_[&machine] = lease.deadline;
                            check_no_overlap(machine);
                          },
                          [&](const member::End&) { leave(); },
                          [&](const member::Orphaned& orphaned) {
                            leave();
                            if (orphaned.handover)
                              machine.after(0s, [this, &machine, orphaned] {
                                seek(machine, orphaned.handover, 50);
                              });
                          },
                          [](const auto&) {}},
               action);
  }

  void check_no_overlap(const Machine& machine) {
    for (const Machine& other : machines_) {
      const bool is_same = other.coordinator == machine.coordinator &&
                           other.placement.attempt == machine.placement.attempt;
      // A frozen machine runs again when it thaws, if its lease still holds then.
      const bool will_run = !other.is_dead && !other.living.empty() &&
                            std::max(world_.now, other.frozen_until) < other.lease_ends_at;
      check(is_same || !machine.runs_ranks() || !will_run, "two attempts at once");
    }
  }

  void obey(Connection& link, const NodeCommand& command) {
    Machine& machine = link.machine;
    std::visit(Overloaded{[&](const StartRanks& start) {
                            check(start.placement.attempt > machine.placement.attempt,
                                  "an attempt's number again");
                            machine.coordinator = link.coordinator.number;
                            machine.lease_ends_at = granted_[&machine];
                            machine.start_ranks(start);
                            check_no_overlap(machine);
                          },
                          [&](const InspectRanks& order) {
                            machine.report(RanksInspected{order.attempt, order.depth});
                          },
                          [&](const StopRanks& stop) { machine.signal_ranks(stop.signal); },
                          [&](const KillRanks&) { machine.signal_ranks(SIGKILL); },
                          [&](const SnapshotCommand& order) { store(machine, order); },
                          [&](const runtime::CopyCommand& order) { copy(machine, order); },
                          [](const auto&) {}},
               command);
  }

  void store(Machine& machine, const SnapshotCommand& command) {
    if (const auto* const commit = std::get_if<runtime::CommitSnapshot>(&command)) {
      for (const Machine& other : machines_) {
        check(other.coordinator != machine.coordinator ||
                  other.placement.attempt != machine.placement.attempt ||
                  other.snapshots.contains(commit->id.number),
              "an incomplete commit");
      }
    } else if (const auto* const save = std::get_if<runtime::SaveSnapshot>(&command)) {
      outcome_.seen.insert("saved");
      machine.after(world_.within(3s), [this, &machine, ticket = save->ticket] {
        const bool is_saved = !dice().one_in(10);
        machine.report(
            SnapshotReport(runtime::SaveEnded{ticket, is_saved, is_saved ? "" : "full"}));
      });
    }
  }

  void copy(Machine& machine, const runtime::CopyCommand& command) {
    using namespace runtime;
    std::visit(
        Overloaded{
            [&](const ListHoldings& list) {
              machine.report(
                  CopyReport(Holdings{list.ticket, {"", machine.number}, machine.shelf}));
            },
            [&](const CopySnapshot& order) {
              HeldPart part = machine.shelf.emplace_back(machine.snapshots.at(order.id.number));
              part.has_shared = order.with_shared;
              machine.after(world_.within(2s), [this, &machine, order, part] {
                Machine& holder = machines_.at(order.to.port - 1U);
                const bool arrives = !holder.is_dead &&
                                     world_.now >= std::max(holder.deaf_until, machine.mute_until);
                if (arrives) holder.shelf.push_back(part);
                machine.report(CopyReport(CopyEnded{order.ticket, arrives ? "" : "cut off"}));
              });
            },
            [&](const DropOlderCopies& keep) {
              std::erase_if(machine.shelf,
                            [&](const HeldPart& part) { return keep.covers(part.id); });
            },
            [&](const DropCopy& drop) {
              std::erase_if(machine.shelf,
                            [&](const HeldPart& part) { return part.id == drop.id; });
            },
            [&](const auto& write) { machine.report(CopyReport(CopyEnded{write.ticket})); }},
        command);
  }

  // A coordinator's driver

  void coordinate(Machine& machine, const std::optional<protocol::Handover>& handover) {
    Coordinator& coordinator =
        coordinators_.emplace_back(static_cast<int>(coordinators_.size()), machine, options_,
                                   world_.now, Authority(terms(), basis_));
    if (basis_ == Basis::kElection) keep_office(coordinator, /*is_first=*/true);
    connect(machine, coordinator, handover);
  }

  // etcd lets the lease run out unless it is renewed, and nobody is elected before that.
  void keep_office(Coordinator& coordinator, bool is_first) {
    Machine& machine = coordinator.machine;
    if (coordinator.has_ended) return;
    if (is_first || world_.now >= std::max(machine.deaf_until, machine.mute_until)) {
      if (&coordinator != &coordinators_.back()) return end(coordinator);
      coordinator.authority.on_elected_until(world_.now + terms().term());
      election_ends_at_ = world_.now + terms().timeout;
    }
    machine.after(terms().ping_interval(),
                  [this, &coordinator] { keep_office(coordinator, false); });
  }

  void end(Coordinator& coordinator) {
    coordinator.has_ended = true;
    for (Connection& link : links_) {
      if (&link.coordinator == &coordinator) hang_up(link);
    }
  }

  void receive(Connection& link, const protocol::ToCoordinator& message) {
    Coordinator& coordinator = link.coordinator;
    link.silence.reset(world_.now);
    if (coordinator.has_ended) return hang_up(link);
    if (const auto* const hello = std::get_if<protocol::Hello>(&message))
      return admit(link, *hello);
    if (!link.is_member) return;
    if (const auto* const ping = std::get_if<protocol::Ping>(&message)) {
      if (ping->echo != 0) coordinator.authority.on_echo(link.id, Time(Duration(ping->echo)));
      link.last_ping = *ping;
      return answer(link);
    }
    tell(coordinator, [&](Supervisor& it) {
      if (const auto* const report = std::get_if<NodeReport>(&message))
        it.on_report(link.id, *report, world_.now);
      if (std::holds_alternative<protocol::Interrupted>(message))
        it.on_node_interrupted(link.id, SIGTERM, world_.now);
    });
  }

  void admit(Connection& link, const protocol::Hello& hello) {
    Coordinator& coordinator = link.coordinator;
    const std::string id = std::to_string(coordinator.number);
    for (Connection& earlier : links_) {
      if (&earlier != &link && &earlier.machine == &link.machine &&
          &earlier.coordinator == &coordinator)
        drop(earlier);
    }
    const bool hands_over = hello.handover && hello.handover->coordinator_id != id;
    // A coordinator that has begun a job of its own takes none over.
    const bool is_foreign = hands_over && !adopters_.contains(&coordinator) &&
                            coordinator.supervisor.has_started_an_attempt();
    if (hands_over && !is_foreign) adopters_.insert(&coordinator);
    tell(coordinator, [&](Supervisor& it) {
      if (is_foreign || it.on_join({link.id, strf("host{}", link.machine.number), hello.ranks},
                                   world_.now, hands_over ? &hello.handover->succession : nullptr))
        return hang_up(link);
      link.is_member = true;
      coordinator.authority.on_echo(link.id, world_.now);
      send_down(link, protocol::Welcome{
                          {.state = it.state(world_.now)}, id, "", to_seconds(terms().timeout)});
      watch_silence(link);
    });
  }

  void answer(Connection& link) {
    const Authority& authority = link.coordinator.authority;
    if (!link.last_ping) return;
    send_down(link,
              protocol::Pong{link.last_ping->sent_at, authority.grant(world_.now).count(),
                             authority.first_attempt(), world_.now.time_since_epoch().count()});
  }

  void watch_silence(Connection& link) {
    link.coordinator.machine.at(link.silence.deadline(), [this, &link] {
      if (!link.is_dropped) link.silence.is_too_long(world_.now) ? drop(link) : watch_silence(link);
    });
  }

  void drop(Connection& link) {
    hang_up(link);
    if (!std::exchange(link.is_member, false)) return;
    link.coordinator.authority.on_gone(link.id);
    tell(link.coordinator, [&](Supervisor& it) { it.on_node_lost(link.id, "", world_.now); });
  }

  void tell(Coordinator& coordinator, const std::function<void(Supervisor&)>& event) {
    Supervisor& supervisor = coordinator.supervisor;
    if (coordinator.has_ended) return;
    event(supervisor);
    const bool has_news = supervisor.take_state_change();
    const bool has_moved_on =
        coordinator.authority.first_attempt() != supervisor.first_live_attempt();
    coordinator.authority.allow_from(supervisor.first_live_attempt());
    for (Connection& link : links_) {
      if (!link.is_member || &link.coordinator != &coordinator) continue;
      if (has_news) send_down(link, protocol::JobNews{.state = supervisor.state(world_.now)});
      if (has_moved_on) answer(link);
    }
    for (const Action& action : supervisor.take_actions()) perform(coordinator, action);
    if (supervisor.deadline() >= coordinator.tick_at) return;
    coordinator.machine.at(coordinator.tick_at = supervisor.deadline(), [this, &coordinator] {
      if (world_.now < coordinator.tick_at) return;
      coordinator.tick_at = kNever;
      tell(coordinator, [this](Supervisor& it) { it.on_tick(world_.now); });
    });
  }

  void perform(Coordinator& coordinator, const Action& action) {
    const auto link = [this](NodeId id) -> Connection& {
      return links_.at(static_cast<std::size_t>(id));
    };
    std::visit(Overloaded{[&](const Command& order) {
                            if (const auto* const start = std::get_if<StartRanks>(&order.command))
                              note_start(coordinator, order.node, *start);
                            if (const auto* const keep = std::get_if<runtime::DropOlderCopies>(
                                    std::get_if<runtime::CopyCommand>(&order.command)))
                              check_is_held_twice(keep->id);
                            send_down(link(order.node), order.command);
                          },
                          [&](const Dismiss& dismiss) {
                            send_down(link(dismiss.node), protocol::Farewell{dismiss.verdict});
                          },
                          [&](const Finish& finish) {
                            outcome_.verdicts.push_back(finish.verdict);
                            has_verdict_ = true;
                            for (Connection& one : links_) {
                              if (&one.coordinator == &coordinator)
                                send_down(one, protocol::Farewell{finish.verdict});
                            }
                            end(coordinator);
                          },
                          [](const auto&) {}},
               action);
  }

  void note_start(Coordinator& coordinator, NodeId node, const StartRanks& start) {
    coordinator.authority.on_started(node);
    if (start.placement.attempt > coordinator.supervisor.state(world_.now).restarts)
      outcome_.seen.insert("resized");
    if (adopters_.contains(&coordinator))
      outcome_.seen.insert(basis_ == Basis::kElection ? "elected" : "replaced");
    if (!start.recoveries.empty()) outcome_.seen.insert("recovered");
  }

  void check_is_held_twice(const runtime::SnapshotId& id) {
    for (const Machine& owner : machines_) {
      if (!owner.snapshots.contains(id.number) ||
          !owner.holds(id, owner.snapshots.at(id.number).ranks[0]))
        continue;
      const int rank = owner.snapshots.at(id.number).ranks[0];
      check(std::ranges::count_if(machines_,
                                  [&](const Machine& one) { return one.holds(id, rank); }) >= 2,
            "an older copy is dropped too early");
    }
  }

  World world_;
  Basis basis_;
  SupervisorOptions options_;
  bool can_go_on_alone_ = false;
  std::deque<Machine> machines_;
  std::deque<Coordinator> coordinators_;
  std::deque<Connection> links_;
  std::map<const Machine*, Connection*> connection_of_;
  std::map<const Machine*, Time> granted_;
  std::set<const Machine*> replaced_;
  std::set<const Coordinator*> adopters_;
  Time election_ends_at_ = kNever;
  bool has_verdict_ = false;
  Outcome outcome_;
};

TEST(Simulation, NeverTwoLiveAttemptsAndAlwaysOneVerdict) {
  const char* const asked = std::getenv("DTRAIN_TEST_SCHEDULES");
  const unsigned schedules = asked != nullptr ? static_cast<unsigned>(std::stoi(asked)) : 10'000;
  std::map<std::string, int> seen;
  for (unsigned seed = 0; seed < schedules; ++seed) {
    const Outcome outcome = Simulation(seed).run();
    ASSERT_THAT(outcome.violations, testing::IsEmpty()) << "seed " << seed;
    for (const std::string& what : outcome.seen) ++seen[what];
  }
  // The schedules prove little unless they reach all of these.
  for (const char* ending : {"succeeded", "stopped", "exit", "node_lost", "rendezvous", "resized",
                             "saved", "recovered", "replaced", "elected"})
    EXPECT_GT(seen[ending], schedules / 100) << ending;
}

}  // namespace
}  // namespace dtrain::launch::simulation
