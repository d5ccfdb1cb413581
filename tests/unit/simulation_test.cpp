// The real Supervisor and Lease, with modelled agents on a network that delays, freezes and splits.
#include <csignal>
#include <deque>
#include <set>

#include "dtrain/overloaded.h"
#include "launcher/supervisor/lease.h"
#include "launcher/supervisor/supervisor.h"
#include "tests/support.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;
using Event = std::function<void()>;

/// One direction of a TCP connection: in order, but as late as the network likes.
struct Wire {
  Time last_arrival;
  Time blocked_until;
};

struct ModelNode {
  NodeId id = 0;
  int ranks = 1;
  Wire up;
  Wire down;
  std::optional<Lease> lease;
  Time last_heard;  // by the coordinator
  bool is_member = false;
  bool is_gone = false;
  int attempt = -1;
  bool is_stopping = false;
  std::set<int> living;
  std::set<std::int64_t> snapshots;
};

struct Outcome {
  int verdicts = 0;
  Verdict verdict;
  int attempts = 0;
  int overlaps = 0;
  int survivors = 0;
  int incomplete_commits = 0;
  int saves = 0;
};

class Simulation {
 public:
  explicit Simulation(unsigned seed)
      : dice_(seed), options_(random_options()), supervisor_(options_, now_) {
    const int count = options_.membership.max_nodes + (dice_.one_in(4) ? up_to(3) - 1 : 0);
    for (int id = 0; id < count; ++id) {
      ModelNode& node = nodes_.emplace_back(ModelNode{.id = id, .ranks = 1 + up_to(2)});
      after(dice_.one_in(5) ? within(40s) : within(1s), [this, &node] { ask_to_join(node); });
      while (dice_.one_in(3)) after(within(60s), [this, &node] { suffer(node); });
    }
    while (dice_.one_in(8)) after(within(60s), [this] { supervisor_.on_interrupt(SIGINT, now_); });
  }

  Outcome run() {
    for (int step = 0; step < 1'000'000; ++step) {
      const Time next =
          std::min(events_.empty() ? kNever : events_.begin()->first, supervisor_.deadline());
      if (next == kNever) break;
      now_ = std::max(now_, next);
      if (supervisor_.deadline() <= now_) {
        supervisor_.on_tick(now_);
      } else {
        events_.extract(events_.begin()).mapped()();
      }
      for (const Action& action : supervisor_.take_actions()) perform(action);
    }
    for (const ModelNode& node : nodes_) outcome_.survivors += static_cast<int>(node.living.size());
    return outcome_;
  }

  int budget() const { return options_.max_restarts; }

 private:
  int up_to(int most) { return static_cast<int>(dice_.below(static_cast<std::size_t>(most) + 1)); }
  Duration within(Duration longest) { return longest * up_to(1000) / 1000; }
  void after(Duration delay, Event event) { events_.emplace(now_ + delay, std::move(event)); }
  Duration heartbeat() const { return options_.timeouts.heartbeat; }

  SupervisorOptions random_options() {
    const int min = 1 + up_to(2);
    return {.membership = {.min_nodes = min,
                           .max_nodes = min + up_to(2),
                           .nodes_can_return = dice_.one_in(2),
                           .join_timeout = 50s},
            .max_restarts = up_to(3),
            .timeouts = {.grace = within(8s), .heartbeat = dice_.one_in(2) ? 10s : 30s}};
  }

  void carry(Wire& wire, Event arrival) {
    wire.last_arrival = std::max(
        {wire.last_arrival, wire.blocked_until, now_ + within(dice_.one_in(50) ? 5s : 20ms)});
    events_.emplace(wire.last_arrival, std::move(arrival));
  }

  void to_coordinator(ModelNode& node, Event arrival) {
    carry(node.up, [this, &node, arrival = std::move(arrival)] {
      if (!node.is_member) return;
      note_life(node);
      arrival();
    });
  }

  void to_agent(ModelNode& node, Event arrival) {
    carry(node.down, [&node, arrival = std::move(arrival)] {
      if (!node.is_gone) arrival();
    });
  }

  void note_life(ModelNode& node) {
    node.last_heard = now_;
    after(heartbeat(), [this, &node] {
      if (now_ >= node.last_heard + heartbeat()) give_up(node);
    });
  }

  void give_up(ModelNode& node) {
    if (!std::exchange(node.is_member, false)) return;
    supervisor_.on_node_lost(node.id, "", now_);
    to_agent(node, [this, &node] { vanish(node); });
  }

  void ask_to_join(ModelNode& node) {
    node.lease.emplace(heartbeat(), now_);
    watch_lease(node);
    carry(node.up, [this, &node] {
      node.is_member = !supervisor_.on_join({node.id, "host", node.ranks}, now_);
      note_life(node);
      to_agent(node, [this, &node] { ping(node); });
    });
  }

  void ping(ModelNode& node) {
    if (node.is_gone) return;
    to_coordinator(node, [this, &node, sent_at = now_] {
      to_agent(node, [this, &node, sent_at] {
        node.lease->renew(sent_at);
        watch_lease(node);
      });
    });
    after(node.lease->ping_interval(), [this, &node] { ping(node); });
  }

  void watch_lease(ModelNode& node) {
    events_.emplace(node.lease->expiry(), [this, &node] {
      if (now_ >= node.lease->expiry()) vanish(node);
    });
  }

  /// The keeper kills the ranks, and the connection closes.
  void vanish(ModelNode& node) {
    node.living.clear();
    if (!std::exchange(node.is_gone, true)) to_coordinator(node, [this, &node] { give_up(node); });
  }

  void suffer(ModelNode& node) {
    const Time healed = now_ + within(dice_.one_in(2) ? 8s : 100s);
    const int fault = up_to(4);
    if (fault == 0) vanish(node);
    if (fault == 1)
      to_coordinator(node,
                     [this, &node] { supervisor_.on_node_interrupted(node.id, SIGTERM, now_); });
    if (fault == 2 || fault == 3) node.up.blocked_until = healed;
    if (fault == 2 || fault == 4) node.down.blocked_until = healed;
  }

  void report(ModelNode& node, const NodeReport& message) {
    to_coordinator(node, [this, &node, message] { supervisor_.on_report(node.id, message, now_); });
  }

  void end_rank(ModelNode& node, int attempt, int rank, const RankEnd& end) {
    if (node.attempt != attempt || node.living.erase(rank) == 0) return;
    report(node, RankEnded{attempt, rank, end});
    if (node.is_stopping && node.living.empty()) report(node, NodeQuiet{attempt});
  }

  void start_ranks(ModelNode& node, const Placement& placement) {
    const int attempt = placement.attempt;
    for (const ModelNode& other : nodes_)
      outcome_.overlaps += other.attempt != attempt && !other.living.empty() ? 1 : 0;
    node.attempt = attempt;
    node.is_stopping = false;
    take_snapshots(node, placement, 1);
    for (int rank = placement.first_rank; rank < placement.first_rank + node.ranks; ++rank) {
      node.living.insert(rank);
      RankEnd end{.exit_code = dice_.one_in(10) ? 1 : 0};
      if (dice_.one_in(2)) end.stderr_tail = "Connection closed by peer [";
      after(end.succeeded() ? 25s + within(5s) : within(25s),
            [this, &node, attempt, rank, end] { end_rank(node, attempt, rank, end); });
    }
  }

  void signal_ranks(ModelNode& node, int attempt, int signal) {
    node.is_stopping = true;
    if (node.living.empty()) report(node, NodeQuiet{attempt});
    for (const int rank : node.living) {
      if (signal != SIGKILL && dice_.one_in(4)) continue;
      after(within(signal == SIGKILL ? 50ms : 3s), [this, &node, attempt, rank, signal] {
        end_rank(node, attempt, rank, {.signal = signal});
      });
    }
  }

  // Ranks that live copy their state every few seconds, and now and then want it on the disk.
  void take_snapshots(ModelNode& node, const Placement& placement, std::int64_t step) {
    after(4s, [this, &node, placement, step] {
      if (node.attempt != placement.attempt || std::ssize(node.living) < node.ranks) return;
      const runtime::SnapshotId id{"", (1000 * placement.attempt) + step};
      node.snapshots.insert(id.number);
      report(node, SnapshotReport(runtime::SnapshotReady{placement.attempt, id, step, node.ranks,
                                                         placement.world_size, step % 3 == 0}));
      take_snapshots(node, placement, step + 1);
    });
  }

  void store(ModelNode& node, const SnapshotCommand& command) {
    if (const auto* const commit = std::get_if<runtime::CommitSnapshot>(&command)) {
      for (const ModelNode& other : nodes_) {
        if (other.attempt == node.attempt && !other.snapshots.contains(commit->id.number))
          ++outcome_.incomplete_commits;
      }
    } else if (const auto* const save = std::get_if<runtime::SaveSnapshot>(&command)) {
      ++outcome_.saves;
      after(within(3s), [this, &node, ticket = save->ticket] {
        const bool is_saved = !dice_.one_in(10);
        report(node, SnapshotReport(runtime::SaveEnded{ticket, is_saved, is_saved ? "" : "full"}));
      });
    }
  }

  void obey(ModelNode& node, const NodeCommand& command) {
    std::visit(
        Overloaded{[&](const StartRanks& start) { start_ranks(node, start.placement); },
                   [&](const InspectRanks& order) {
                     report(node, RanksInspected{order.attempt, order.depth});
                   },
                   [&](const StopRanks& stop) { signal_ranks(node, stop.attempt, stop.signal); },
                   [&](const KillRanks& kill) { signal_ranks(node, kill.attempt, SIGKILL); },
                   [](const SignalRanks&) {}, [](const ProfileRanks&) {},
                   [&](const SnapshotCommand& order) { store(node, order); }},
        command);
  }

  void perform(const Action& action) {
    const auto send_home = [this](ModelNode& node) {
      to_agent(node, [this, &node] { vanish(node); });
    };
    std::visit(Overloaded{[&](const Command& order) {
                            ModelNode& node = nodes_.at(static_cast<std::size_t>(order.node));
                            to_agent(node, [this, &node, order] { obey(node, order.command); });
                          },
                          [&](const ResetStore&) { ++outcome_.attempts; },
                          [&](const Dismiss& dismiss) {
                            send_home(nodes_.at(static_cast<std::size_t>(dismiss.node)));
                          },
                          [&](const Finish& finish) {
                            ++outcome_.verdicts;
                            outcome_.verdict = finish.verdict;
                            std::ranges::for_each(nodes_, send_home);
                          },
                          [](const auto&) {}},
               action);
  }

  test::Dice dice_;
  Time now_;
  SupervisorOptions options_;
  Supervisor supervisor_;
  std::deque<ModelNode> nodes_;
  std::multimap<Time, Event> events_;
  Outcome outcome_;
};

TEST(Simulation, NeverTwoLiveAttemptsAndAlwaysOneVerdict) {
  const char* const asked = std::getenv("DTRAIN_TEST_SCHEDULES");
  const unsigned schedules = asked != nullptr ? static_cast<unsigned>(std::stoi(asked)) : 10'000;
  std::map<std::string, int> seen;
  for (unsigned seed = 0; seed < schedules; ++seed) {
    Simulation simulation(seed);
    const Outcome outcome = simulation.run();
    const Verdict& verdict = outcome.verdict;
    ASSERT_EQ(outcome.overlaps, 0) << "seed " << seed;
    ASSERT_EQ(outcome.incomplete_commits, 0) << "seed " << seed;
    ASSERT_EQ(outcome.verdicts, 1) << "seed " << seed;
    ASSERT_EQ(outcome.survivors, 0) << "seed " << seed;
    ASSERT_LE(verdict.restarts, simulation.budget()) << "seed " << seed;
    ASSERT_EQ(verdict.exit_code == 0, verdict.status == Verdict::Status::kSucceeded)
        << "seed " << seed;
    ++seen[verdict.failure ? name_of(verdict.failure->kind) : name_of(verdict.status)];
    if (outcome.attempts > verdict.restarts + 1) ++seen["resized"];
    if (outcome.saves > 0) ++seen["saved"];
  }
  // The schedules prove little unless they reach all of these.
  for (const char* ending :
       {"succeeded", "stopped", "exit", "node_lost", "rendezvous", "resized", "saved"})
    EXPECT_GT(seen[ending], schedules / 100) << ending;
}

}  // namespace
}  // namespace dtrain::launch
