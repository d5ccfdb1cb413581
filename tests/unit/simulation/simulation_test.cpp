// The real roles, election, supervisor and leases, on machines that die, reboot and freeze, and on
// a network that delays and splits. The coordinator is the only one, is replaced at its address, or
// is elected. DTRAIN_TEST_TRACE=SEED prints what happens in one schedule.
#include <list>

#include "launcher/role/office.h"
#include "launcher/role/role.h"
#include "tests/unit/simulation/etcd.h"
#include "tests/unit/simulation/training.h"

namespace dtrain::launch::simulation {
namespace {

using Basis = Authority::Basis;
constexpr Duration kLongestDelay = 5s;

class Coordinator;
class Launcher;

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
    std::visit(
        Overloaded{[&](const StartRanks& start) {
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
                   [&](const runtime::CopyCommand& order) { training.execute(machine, order); },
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

/// Does for role::Office what job/coordinator.cpp and network/ do, and checks what it decides.
class Coordinator final : role::Office::Driver {
 public:
  using Announce = std::function<void(const std::string&, std::optional<int>)>;

  Coordinator(Cluster& cluster, Machine& own, const std::optional<protocol::Handover>& handover,
              const std::atomic<Time>* elected_until, Announce announce)
      : machine(own),
        cluster_(cluster),
        world_(cluster.world),
        number_(static_cast<int>(cluster.coordinators.size())),
        office_({strf("c{}", number_),
                 strf("job{}", number_),
                 "",
                 "",
                 {},
                 cluster.options.may_be_taken_over,
                 Node{0, strf("host{}", own.number), own.ranks, std::nullopt, 0},
                 handover},
                *this),
        authority_(cluster.terms(), cluster.basis()),
        elected_until_(elected_until),
        announce_(std::move(announce)),
        is_orphaned_(!handover && !own.disk->run_id.empty()) {}

  void start() {
    renew_own();
    is_orphaned_ ? office_.await_orphans(machine.disk->run_id, world_.now + 30s)
                 : office_.open(world_.now);
    act();
  }

  void accept(const std::shared_ptr<Connection>& link) {
    links_.push_back(link);
    link->id = static_cast<NodeId>(links_.size());
    watch_silence(*link);
  }

  void receive(Connection& link, const protocol::ToCoordinator& message) {
    if (has_ended) return hang_up(link);
    if (link.is_dropped) return;
    link.silence.reset(world_.now);
    if (const auto* const ping = std::get_if<protocol::Ping>(&message)) {
      if (!link.is_member) return send(link, protocol::Pong{ping->sent_at});
      if (ping->echo != 0) authority_.on_echo(link.id, Time(Duration(ping->echo)));
      link.last_ping = *ping;
      return answer(link);
    }
    if (const auto* const hello = std::get_if<protocol::Hello>(&message)) {
      for (const auto& earlier : links_) {
        if (earlier->id < link.id && &earlier->machine == &link.machine) drop(*earlier);
      }
      if (!has_ended)
        office_.on_hello({link.id, strf("host{}", link.machine.number), hello->ranks}, *hello,
                         world_.now);
    }
    if (const auto* const report = std::get_if<NodeReport>(&message))
      office_.supervisor()->on_report(link.id, *report, world_.now);
    if (std::holds_alternative<protocol::Interrupted>(message))
      office_.supervisor()->on_node_interrupted(link.id, SIGTERM, world_.now);
    act();
  }

  void drop(Connection& link) {
    if (link.is_dropped) return;
    hang_up(link);
    if (has_ended) return;
    if (std::exchange(link.is_member, false)) changed_at_ = world_.now;
    authority_.on_gone(link.id);
    office_.on_lost(link.id, "", world_.now);
    act();
  }

  void interrupt() {
    if (has_ended || office_.supervisor() == nullptr) return;
    office_.supervisor()->on_interrupt(SIGINT, world_.now);
    act();
  }

  std::optional<protocol::Handover> hand_over() const { return office_.hand_over("", world_.now); }

  void end() {
    has_ended = true;
    for (const auto& link : links_) hang_up(*link);
  }

  /// After a quiet time, the loss of any one node must cost no state that has been safe.
  void check_survives_loss_of(const Machine& victim) {
    constexpr Duration kQuiet = 20s;
    std::vector<const Machine*> nodes = members();
    const auto is_calm = [&](const Machine* one) { return one->is_calm_for(kQuiet); };
    if (has_ended || office_.supervisor() == nullptr || office_.supervisor()->is_ending() ||
        nodes.size() < 2 || changed_at_ > world_.now - kQuiet ||
        !std::ranges::all_of(nodes, is_calm))
      return;
    const std::int64_t safe = std::min(safe_step_, cluster_.training.best_step(nodes, world_.now));
    std::erase(nodes, &victim);
    world_.check(cluster_.training.best_step(nodes, world_.now) >= safe,
                 "state is left with one holder");
  }

  Machine& machine;
  bool has_ended = false;

 private:
  SupervisorOptions open(const protocol::Handover* handover) override {
    is_refused_ = is_orphaned_ && handover == nullptr;
    if (machine.disk->run_id.empty()) machine.disk->run_id = strf("run{}", number_);
    machine.on_report = [this](const NodeReport& report) {
      if (has_ended) return;
      office_.supervisor()->on_report(0, report, world_.now);
      act();
    };
    return cluster_.options;
  }
  RunReference run() const override { return {.id = machine.disk->run_id}; }
  void adopt(const protocol::Handover& handover) override {
    machine.disk->run_id = handover.run.id;
    // What a node has been told is what its job knows.
    for (const auto& mark : handover.succession.state.marks) {
      if (std::pair(mark.second.attempt, mark.second.copied) > std::pair(safe_attempt_, safe_step_))
        std::tie(safe_attempt_, safe_step_) = std::pair(mark.second.attempt, mark.second.copied);
    }
  }
  void announce(const std::string& instance) override {
    instance_ = instance;
    announce_(instance, std::nullopt);
  }
  void say(const std::string& text) override {
    world_.trace(machine.number, text);
    world_.seen.insert("gave way");
    safe_step_ = safe_attempt_ = 0;
  }

  void admit(NodeId node, const protocol::Hello& /*hello*/) override {
    Connection& link = link_of(node);
    link.is_member = true;
    changed_at_ = world_.now;
    authority_.on_echo(node, world_.now);
    send(link, protocol::Welcome{office_.news(world_.now), office_.id(), "",
                                 to_seconds(cluster_.terms().timeout)});
  }

  void refuse(NodeId node, const std::string& reason) override {
    constexpr std::int64_t kLagOfNews = 8;
    const Training& training = cluster_.training;
    world_.trace(machine.number, strf("refuses {}: {}", link_of(node).machine.number, reason));
    world_.check(
        office_.supervisor()->is_ending() ||
            training.best_step({&link_of(node).machine}, world_.now) <=
                std::max(safe_step_, training.best_step(members(), world_.now)) + kLagOfNews,
        "a node with later state is refused");
    send(link_of(node), protocol::Refusal{reason});
  }

  Connection& link_of(NodeId node) { return *links_.at(static_cast<std::size_t>(node - 1)); }

  std::vector<const Machine*> members() const {
    std::vector<const Machine*> nodes{&machine};
    for (const auto& link : links_) {
      if (link->is_member) nodes.push_back(&link->machine);
    }
    return nodes;
  }

  void send(Connection& link, const protocol::ToAgent& message) {
    if (!link.is_dropped)
      cluster_.carry(machine, link.machine, link.down,
                     [&link, message] { link.on_message(message); });
  }

  void hang_up(Connection& link) {
    if (!std::exchange(link.is_dropped, true))
      cluster_.carry(machine, link.machine, link.down, link.on_closed);
  }

  Duration grant() {
    if (elected_until_ != nullptr) authority_.on_elected_until(*elected_until_);
    return authority_.grant(world_.now);
  }

  void answer(Connection& link) {
    if (!link.last_ping) return;
    send(link, protocol::Pong{link.last_ping->sent_at, grant().count(), authority_.first_attempt(),
                              world_.now.time_since_epoch().count()});
  }

  void renew_own() {
    if (has_ended) return;
    const bool is_sole = cluster_.basis() == Basis::kSoleCoordinator;
    cluster_.renew_lease(machine, is_sole ? kNever : world_.now + grant(),
                         authority_.first_attempt());
    machine.set_alarm(renew_at_, world_.now + cluster_.terms().ping_interval(),
                      [this] { renew_own(); });
  }

  void watch_silence(Connection& link) {
    machine.at(link.silence.deadline(), [this, &link] {
      if (!link.is_dropped) link.silence.is_too_long(world_.now) ? drop(link) : watch_silence(link);
    });
  }

  void act() {
    if (is_refused_ && !has_ended)
      return perform(Finish{{.status = Verdict::Status::kFailed, .exit_code = 2}});
    if (!has_ended && elected_until_ != nullptr && world_.now >= elected_until_->load()) {
      deferred_since_ = std::min(deferred_since_, world_.now);
      return machine.set_alarm(retry_at_, world_.now + 200ms, [this] { act(); });
    }
    while (!has_ended && office_.supervisor() != nullptr) {
      Supervisor& supervisor = *office_.supervisor();
      const bool has_news = supervisor.take_state_change();
      const bool has_moved_on = authority_.first_attempt() != supervisor.first_live_attempt();
      authority_.allow_from(supervisor.first_live_attempt());
      if (has_moved_on) renew_own();
      for (const auto& link : links_) {
        if (link->is_member && has_news) send(*link, office_.news(world_.now));
        if (link->is_member && has_moved_on) answer(*link);
      }
      const Actions actions = supervisor.take_actions();
      if (actions.empty() && !office_.advance(world_.now)) break;
      for (const Action& action : actions)
        std::visit([this](const auto& one) { perform(one); }, action);
    }
    deferred_since_ = kNever;
    if (has_ended) return;
    machine.set_alarm(tick_at_, office_.deadline(), [this] {
      if (!has_ended) office_.on_tick(world_.now);
      act();
    });
  }

  void perform(const Command& order) {
    Machine& target = order.node == 0 ? machine : link_of(order.node).machine;
    if (const auto* const start = std::get_if<StartRanks>(&order.command)) {
      authority_.on_started(order.node);
      if (start->placement.node_rank == 0) check_start(target, *start);
    }
    if (const auto* const keep = std::get_if<runtime::DropOlderCopies>(
            std::get_if<runtime::CopyCommand>(&order.command)))
      check_is_held_twice(keep->id);
    order.node == 0 ? cluster_.obey(machine, order.command, number_, instance_)
                    : send(link_of(order.node), order.command);
  }

  void perform(const Say& line) {
    world_.trace(machine.number, line.text);
    if (contains(line.text, "for a lost node"))
      waits_since_ = std::min(deferred_since_, world_.now);
    if (contains(line.text, "goes back")) has_said_it_goes_back_ = true;
  }

  void perform(const Dismiss& dismiss) {
    send(link_of(dismiss.node), protocol::Farewell{dismiss.verdict});
  }

  void perform(const Finish& finish) {
    cluster_.verdicts.push_back(finish.verdict);
    for (const auto& link : links_) {
      if (link->is_member) send(*link, protocol::Farewell{finish.verdict});
    }
    end();
    announce_(instance_, finish.verdict.exit_code);
  }

  void perform(const auto& /*action*/) {}

  void check_start(const Machine& home, const StartRanks& start) {
    const std::int64_t step = Training::planned_step(home, start);
    world_.trace(machine.number, strf("attempt {} on {} nodes, planned from {}",
                                      start.placement.attempt, start.placement.node_count, step));
    if (office_.has_adopted())
      world_.seen.insert(cluster_.basis() == Basis::kElection ? "elected" : "replaced");
    if (start.placement.attempt > office_.news(world_.now).state.restarts)
      world_.seen.insert("resized");
    if (start.keeps_snapshots && start.recoveries.empty()) return;
    // What has come since the nodes were asked, or is on a node that does not answer, cannot count.
    std::vector<const Machine*> nodes = members();
    const Duration lately = cluster_.terms().timeout + cluster_.options.membership.join_timeout;
    std::erase_if(nodes, [&](const Machine* one) { return !one->is_calm_for(lately); });
    const Time asked_at = std::min(waits_since_, world_.now) - (2 * kLongestDelay);
    world_.check(step >= cluster_.training.best_step(nodes, asked_at),
                 "an attempt starts behind what a node holds");
    world_.check(!cluster_.training.takes_void_snapshot(start, safe_attempt_) ||
                     cluster_.training.best_step(nodes, asked_at) == 0,
                 "the job jumps forward to state that it has left");
    if (step < safe_step_) {
      world_.seen.insert("went back");
      world_.check(has_said_it_goes_back_, "the job goes back without a word");
      world_.check(waits_since_ <= world_.now - cluster_.terms().loyalty(),
                   "the job goes back without waiting");
    }
    cluster_.training.void_after(safe_step_ = step, instance_);
    safe_attempt_ = start.placement.attempt;
    waits_since_ = kNever;
    has_said_it_goes_back_ = false;
  }

  void check_is_held_twice(const runtime::SnapshotId& id) {
    const auto has_moved_on = [this](const Machine& one) { return one.coordinator > number_; };
    if (std::ranges::any_of(cluster_.machines, has_moved_on)) return;
    for (const Machine& owner : cluster_.machines) {
      if (!owner.snapshots.contains(id.number)) continue;
      const runtime::HeldPart& part = owner.snapshots.at(id.number);
      const auto holds = [&](const Machine& one) {
        return std::ranges::any_of(one.shelf, [&](const auto& it) {
          return it.held.id == id && it.held.ranks == part.ranks;
        });
      };
      safe_step_ = part.step;
      world_.check(!holds(owner) || std::ranges::count_if(cluster_.machines, holds) >= 2,
                   "an older copy is dropped too early");
    }
  }

  Cluster& cluster_;
  World& world_;
  int number_;
  role::Office office_;
  Authority authority_;
  const std::atomic<Time>* elected_until_;
  Announce announce_;
  bool is_orphaned_;
  bool is_refused_ = false;
  std::string instance_;
  std::vector<std::shared_ptr<Connection>> links_;
  Time tick_at_ = kNever;
  Time renew_at_ = kNever;
  Time retry_at_ = kNever;

  std::int64_t safe_step_ = 0;  // the last that was on two nodes, or that an attempt began from
  int safe_attempt_ = 0;
  Time changed_at_ = world_.now;
  Time deferred_since_ = kNever;  // while its actions wait for its lease
  Time waits_since_ = kNever;
  bool has_said_it_goes_back_ = false;
};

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

/// One job, and the faults that befall it.
class Schedule {
 public:
  Schedule(unsigned seed, bool is_traced) : cluster_(seed) {
    const auto basis = static_cast<Basis>(seed % 3);
    const int min = 1 + world_.up_to(2);
    const int max = std::max(min + world_.up_to(1), basis == Basis::kSoleCoordinator ? 1 : 2);
    world_.is_traced = is_traced;
    cluster_.options = {
        .membership = {.min_nodes = min,
                       .max_nodes = max,
                       .nodes_can_return =
                           basis != Basis::kSoleCoordinator || world_.dice.one_in(2),
                       .join_timeout = 80s,
                       .authority = basis},
        .max_restarts = world_.up_to(8),
        .timeouts = {.grace = world_.within(8s), .heartbeat = world_.dice.one_in(4) ? 30s : 10s},
        .keeps_copies = true,
        .may_be_taken_over = basis != Basis::kSoleCoordinator};
    const int count = max + (world_.dice.one_in(2) ? world_.up_to(2) : 0);
    can_go_on_alone_ = count > min || min == 1;
    for (int at = 0; at < count; ++at)
      boot(world_.within(at == 0 ? 0s : world_.dice.one_in(5) ? 40s : 1s), at == 0, nullptr);
    // Faults come in bursts, so that one meets what the last has left.
    Time time = world_.now;
    for (int faults = world_.up_to(6); faults > 0; --faults)
      world_.at(time += world_.within(world_.dice.one_in(3) ? 2s : 50s), [this] { strike(); });
    if (world_.dice.one_in(8))
      world_.at(world_.now + world_.within(60s), [this] { suspend_all(); });
  }

  const World& run() {
    for (int step = 0; world_.violations.empty() && world_.step(); ++step)
      world_.check(step < 1'000'000, "it never ends");
    if (!world_.violations.empty()) return world_;
    for (const Machine& machine : cluster_.machines) world_.check(machine.is_dead, "a survivor");
    world_.check(cluster_.basis() != Basis::kSoleCoordinator || cluster_.verdicts.size() == 1,
                 "not one verdict");
    for (const Verdict& verdict : cluster_.verdicts) {
      world_.check(verdict.restarts <= cluster_.options.max_restarts, "too many restarts");
      world_.check((verdict.exit_code == 0) == (verdict.status == Verdict::Status::kSucceeded),
                   "a wrong status");
      world_.seen.insert(verdict.failure ? name_of(verdict.failure->kind)
                                         : name_of(verdict.status));
    }
    return world_;
  }

 private:
  void boot(Duration delay, bool has_address, const std::shared_ptr<Disk>& disk) {
    const auto number = static_cast<std::uint16_t>(cluster_.machines.size() + 1);
    Machine& machine = cluster_.machines.emplace_back(world_, number, 1 + world_.up_to(1),
                                                      disk ? disk : std::make_shared<Disk>());
    machine.after(delay, [this, &machine, has_address] {
      world_.trace(machine.number, "boots");
      if (has_address) cluster_.owner_of_address = machine.number;
      launchers_.emplace_back(cluster_, machine)
          .start(has_address && cluster_.basis() != Basis::kElection);
    });
  }

  void strike() {
    std::vector<Launcher*> living;
    for (Launcher& one : launchers_) {
      if (!one.machine.is_dead) living.push_back(&one);
    }
    if (living.empty()) return;
    Launcher& victim = *living[world_.dice.below(living.size())];
    Machine& machine = victim.machine;
    const bool has_address =
        cluster_.basis() != Basis::kElection && machine.number == cluster_.owner_of_address;
    const int fault = world_.up_to(11);
    if (fault == 0) return machine.after(0s, [&victim] { victim.interrupt(); });
    if (has_address && cluster_.basis() == Basis::kSoleCoordinator) return;
    const Time healed = world_.now + world_.within(world_.dice.one_in(2) ? 8s : 60s);
    const bool dies = fault > 6;
    world_.trace(machine.number, dies ? "dies"
                                      : strf("has fault {} for {}", fault,
                                             format_seconds(to_seconds(healed - world_.now))));
    if (fault >= 1 && fault <= 4) machine.mute_until = std::max(machine.mute_until, healed);
    if (fault >= 2 && fault <= 5) machine.deaf_until = std::max(machine.deaf_until, healed);
    if (fault == 6) machine.frozen_until = std::max(machine.frozen_until, healed);
    if (dies) {
      for (const auto& coordinator : cluster_.coordinators)
        coordinator->check_survives_loss_of(machine);
      // After a power cut, nothing tells the others.
      if (world_.dice.one_in(3)) machine.mute_until = healed;
      victim.exit();
    }
    // An address may pass to a replacement while the old coordinator lives, but then nothing short
    // of an election could keep that one from going on with spares of its own.
    const bool is_replaced =
        dies ? !world_.dice.one_in(6) : has_address && !can_go_on_alone_ && world_.dice.one_in(2);
    if (!is_replaced || (has_address && !replaced_.insert(&machine).second)) return;
    boot(world_.within(20s), has_address, dies && world_.dice.one_in(2) ? machine.disk : nullptr);
    if (dies && world_.dice.one_in(3)) {
      can_go_on_alone_ = true;
      if (replaced_.size() <= (has_address ? 1 : 0)) boot(world_.within(5s), false, nullptr);
    }
  }

  void suspend_all() {
    const Time end = world_.now + world_.within(200s);
    world_.trace(0, "all are suspended");
    for (Machine& machine : cluster_.machines)
      machine.frozen_until = std::max(machine.frozen_until, end + world_.within(100ms));
  }

  Cluster cluster_;
  World& world_ = cluster_.world;
  std::deque<Launcher> launchers_;
  std::set<const Machine*> replaced_;
  bool can_go_on_alone_ = false;
};

TEST(Simulation, NoStateIsLostAndNeverTwoAttemptsRun) {
  const auto number_in = [](const char* name, unsigned otherwise) {
    const char* const text = std::getenv(name);
    return text != nullptr ? static_cast<unsigned>(std::stoi(text)) : otherwise;
  };
  if (const unsigned seed = number_in("DTRAIN_TEST_TRACE", 0)) Schedule(seed, true).run();
  const unsigned first = number_in("DTRAIN_TEST_SEED", 1);
  const unsigned schedules = number_in("DTRAIN_TEST_SCHEDULES", 3000);
  std::map<std::string, unsigned> seen;
  std::map<std::string, std::vector<unsigned>> violations;
  for (unsigned seed = first; seed < first + schedules; ++seed) {
    Schedule schedule(seed, false);
    const World& world = schedule.run();
    for (const std::string& what : world.violations) violations[what].push_back(seed);
    for (const std::string& what : world.seen) ++seen[what];
  }
  EXPECT_THAT(violations, testing::IsEmpty()) << "each is listed with its seeds";
  // The schedules prove little unless they reach all of these.
  for (const char* what :
       {"succeeded", "stopped", "exit", "node_lost", "rendezvous", "resized", "saved", "recovered",
        "replaced", "elected", "repaired", "rebooted", "went back", "gave way"})
    EXPECT_GE(seen[what], schedules / 500) << what;
}

}  // namespace
}  // namespace dtrain::launch::simulation
