// The real roles, election, supervisor, leases, snapshot stores and replicators, on machines that
// die, reboot and freeze, and on a network that delays and splits. The coordinator is the only one,
// is replaced at its address, or is elected. DTRAIN_TEST_TRACE=SEED prints one schedule.
#include "tests/unit/simulation/launcher.h"

namespace dtrain::launch::simulation {
namespace {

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
    perhaps_replace(machine, has_address, dies);
  }

  // An address may pass to a replacement while the old coordinator lives, but then nothing short
  // of an election could keep that one from going on with spares of its own.
  void perhaps_replace(const Machine& machine, bool has_address, bool dies) {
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
       {"succeeded", "stopped", "exit", "node_lost", "rendezvous", "resized", "saved", "kept",
        "recovered", "replaced", "elected", "repaired", "rebooted", "went back", "gave way"})
    EXPECT_GE(seen[what], schedules / 500) << what;
}

}  // namespace
}  // namespace dtrain::launch::simulation
