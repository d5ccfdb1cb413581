#pragma once

#include "launcher/role/office.h"
#include "tests/unit/simulation/cluster.h"

namespace dtrain::launch::simulation {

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
    cluster_.training.give_up(instance_);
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

}  // namespace dtrain::launch::simulation
