#pragma once

#include "tests/unit/simulation/coordinator.h"

namespace dtrain::launch::simulation {

/// Does for role::Core, member::Core and role::Election what job/launcher.cpp and its parts do.
class Launcher {
 public:
  Launcher(Cluster& cluster, Machine& own)
      : machine(own),
        cluster_(cluster),
        world_(cluster.world),
        core_({"", cluster.options.membership.join_timeout, cluster.basis() == Basis::kElection}),
        etcd_(cluster.etcd, own),
        election_(etcd_, strf("m{}", own.number), cluster.terms().timeout, 3s) {}

  void start(bool leads) {
    if (leads) core_.begin_to_lead();
    if (leads) return perform(role::Lead{});
    core_.begin_to_follow({.patience = cluster_.options.membership.join_timeout}, world_.now);
    act();
  }

  void interrupt() {
    if (coordinator_) return coordinator_->interrupt();
    if (uplink_) tell(uplink_, [this](member::Core& it) { it.on_interrupt(SIGTERM, world_.now); });
  }

  /// The kernel closes its connections.
  void exit() {
    hang_up();
    if (coordinator_) coordinator_->end();
    machine.is_dead = true;
  }

  Machine& machine;

 private:
  struct Uplink {
    member::Core core;
    std::shared_ptr<Coordinator> coordinator;
    std::shared_ptr<Connection> link;
    std::string instance;
    int number = 0;  // of the coordinator
    Time tick_at = kNever;
  };

  void act() {
    for (const role::Action& action : core_.take_actions())
      std::visit([this](const auto& one) { perform(one); }, action);
    machine.set_alarm(tick_at_, core_.deadline(), [this] {
      core_.on_tick(world_.now);
      act();
    });
  }

  void perform(const role::Dial& dial) {
    hang_up();
    const member::Core core({{.ranks = machine.ranks, .handover = dial.handover},
                             "",
                             cluster_.terms().timeout,
                             cluster_.basis() == Basis::kElection,
                             world_.now});
    connect(uplink_ = std::make_shared<Uplink>(core), dial.port, world_.now + dial.patience);
  }

  void connect(const std::shared_ptr<Uplink>& uplink, std::uint16_t port, Time deadline) {
    if (uplink != uplink_) return;
    const int wanted = port != 0 ? port : cluster_.owner_of_address;
    for (int number = 0; const auto& one : cluster_.coordinators) {
      if (one->machine.number == wanted && !one->has_ended && one->machine.is_in_touch() &&
          machine.is_in_touch())
        std::tie(uplink->coordinator, uplink->number) = std::pair(one, number);
      ++number;
    }
    if (!uplink->coordinator) {
      return machine.after(250ms, [this, uplink, port, deadline] {
        if (world_.now < deadline) return connect(uplink, port, deadline);
        tell(uplink, [this](member::Core& it) { it.on_closed("", false, world_.now); });
      });
    }
    const std::weak_ptr weak = uplink;
    const auto on_message = [this, weak](const protocol::ToAgent& message) {
      tell(weak.lock(), [&](member::Core& it) {
        world_.check(it.on_message(message, world_.now), "a message out of turn");
      });
    };
    const auto on_closed = [this, weak] {
      tell(weak.lock(), [this](member::Core& it) { it.on_closed("", false, world_.now); });
    };
    uplink->link = std::make_shared<Connection>(machine, on_message, on_closed,
                                                Silence(cluster_.terms().timeout, world_.now));
    uplink->coordinator->accept(uplink->link);
    tell(uplink, [this](member::Core& it) { it.on_connected("", world_.now); });
  }

  void send_up(const Uplink& uplink,
               const std::function<void(Coordinator&, Connection&)>& arrival) {
    cluster_.carry(machine, uplink.coordinator->machine, uplink.link->up,
                   [arrival, to = uplink.coordinator.get(), link = uplink.link.get()] {
                     arrival(*to, *link);
                   });
  }

  void hang_up() {
    if (const auto uplink = std::exchange(uplink_, nullptr); uplink && uplink->link)
      send_up(*uplink, &Coordinator::drop);
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): an action may let the launcher's own go
  void tell(std::shared_ptr<Uplink> uplink, const std::function<void(member::Core&)>& event) {
    if (!uplink || uplink != uplink_) return;
    event(uplink->core);
    for (const member::Action& action : uplink->core.take_actions()) {
      std::visit(
          Overloaded{[&](const protocol::ToCoordinator& message) {
                       send_up(*uplink, [message](Coordinator& it, Connection& link) {
                         it.receive(link, message);
                       });
                     },
                     [&](const member::Join& join) { take_place(*uplink, join.welcome.job); },
                     [&](const NodeCommand& command) {
                       cluster_.obey(machine, command, uplink->number, uplink->instance);
                     },
                     [&](const member::RunUntil& lease) {
                       cluster_.renew_lease(machine, lease.deadline, lease.first_attempt);
                     },
                     [&](const member::End& end) { core_.end(end.verdict); },
                     [&](const member::Orphaned& orphaned) {
                       hang_up();
                       core_.on_orphaned(orphaned, world_.now);
                     },
                     [&](const member::Say& line) { perform(line); }, [](const auto&) {}},
          action);
    }
    act();
    machine.set_alarm(uplink->tick_at, uplink->core.deadline(), [this, uplink] {
      tell(uplink, [this](member::Core& it) { it.on_tick(world_.now); });
    });
  }

  void take_place(Uplink& uplink, const protocol::JobNews& job) {
    if (machine.starts == 0 && uplink.instance.empty() &&
        machine.disk->checkpoint + machine.disk->copied_checkpoint > 0) {
      if (machine.disk->run_id != role::run_id_of(job))
        return core_.fail("its disk has another run", 2);
      world_.seen.insert("rebooted");
    }
    machine.disk->run_id = role::run_id_of(job);
    uplink.instance = job.instance;
    machine.on_report = [this](const NodeReport& report) {
      tell(uplink_, [&](member::Core& it) { it.on_report(report); });
    };
    core_.on_joined();
  }

  void perform(const role::Clear& /*clear*/) {
    hang_up();
    ++machine.uplinks;
    cluster_.training.state_of(machine).abandon_all();
    machine.is_stopping = true;
    machine.on_report = [](const auto&) {};
    machine.living.clear();
    machine.after(world_.within(50ms), [this] {
      core_.on_cleared(world_.now);
      act();
    });
  }

  void perform(const role::Lead& lead) {
    world_.trace(machine.number, "leads");
    const bool is_elected = cluster_.basis() == Basis::kElection;
    const auto announce = [this, is_elected](const std::string& instance, std::optional<int> code) {
      if (is_elected) election_.announce({"", instance, {"host"}, machine.number, code});
      if (is_elected) code ? election_.leave() : turn_at(world_.now);
      if (code) exit();
    };
    coordinator_ =
        std::make_shared<Coordinator>(cluster_, machine, lead.handover,
                                      is_elected ? &election_.elected_until() : nullptr, announce);
    cluster_.coordinators.emplace_back(coordinator_)->start();
  }

  void perform(const role::Seek& seek) {
    election_.seek(seek.instance);
    turn_at(world_.now);
  }
  void perform(const role::Settle& /*settle*/) {
    election_.settle();
    turn_at(world_.now);
  }
  void perform(const member::Say& line) { world_.trace(machine.number, line.text); }
  void perform(const member::End& /*end*/) {
    election_.leave();
    exit();
  }

  void turn_at(Time time) {
    machine.set_alarm(turn_at_, time, [this] {
      const role::Election::Turn turn = election_.take_turn();
      turn_at(turn.next);
      if (turn.watches) cluster_.etcd.watchers.emplace_back([this] { turn_at(world_.now + 50ms); });
      // The news crosses from the election's thread, while the node may have moved on.
      if (turn.news) machine.after(5ms, [this, news = *turn.news] { on_election(news); });
    });
  }

  void on_election(const role::ElectionNews& news) {
    if (coordinator_ && std::holds_alternative<role::Deposed>(news)) {
      coordinator_->end();
      core_.on_deposed("", std::exchange(coordinator_, nullptr)->hand_over(), machine.starts > 0,
                       world_.now);
    } else {
      core_.on_election(news, world_.now);
    }
    act();
  }

  Cluster& cluster_;
  World& world_;
  role::Core core_;
  EtcdClient etcd_;
  role::Election election_;
  std::shared_ptr<Uplink> uplink_;
  std::shared_ptr<Coordinator> coordinator_;
  Time tick_at_ = kNever;
  Time turn_at_ = kNever;
};

}  // namespace dtrain::launch::simulation
