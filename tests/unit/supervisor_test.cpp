#include "launcher/supervisor/supervisor.h"

#include "tests/unit/scenario.h"

namespace dtrain::launch {
namespace {

using scenario::Event;

std::string describe_snapshot_command(const SnapshotCommand& command) {
  return std::visit(
      Overloaded{
          [](const runtime::CommitSnapshot& one) { return strf("commit {}", one.id.number); },
          [](const runtime::SaveSnapshot& one) {
            return strf("save {} as ticket {}", one.id.number, one.ticket);
          },
          [](const runtime::AbandonSave& one) { return strf("abandon ticket {}", one.ticket); }},
      command);
}

std::string describe_command(const NodeCommand& command) {
  return std::visit(
      Overloaded{[](const StartRanks& start) {
                   return strf("start attempt {} from rank {} of {}{}", start.placement.attempt,
                               start.placement.first_rank, start.placement.world_size,
                               start.known_checkpoints.empty()
                                   ? ""
                                   : strf(", knowing of step {}",
                                          start.known_checkpoints.begin()->second.step));
                 },
                 [](const SignalRanks& order) { return "pass on " + signal_name(order.signal); },
                 [](const InspectRanks& order) {
                   return order.depth == Depth::kStacks
                              ? "collect stacks"
                              : "report " + scenario::name_of(order.depth);
                 },
                 [](const ProfileRanks&) { return std::string("profile"); },
                 [](const StopRanks& stop) { return "stop with " + signal_name(stop.signal); },
                 [](const KillRanks&) { return std::string("kill"); },
                 [](const SnapshotCommand& order) { return describe_snapshot_command(order); }},
      command);
}

std::string describe_verdict(const Verdict& verdict) {
  std::string text = strf("finish {} exit={} restarts={}", name_of(verdict.status),
                          verdict.exit_code, verdict.restarts);
  if (const auto& failure = verdict.failure)
    text += strf(" cause={} kind={}", failure->rank.value_or(-1), name_of(failure->kind));
  return text;
}

class SupervisorStory final : public scenario::Story {
  void tell(const Event& event) override {
    if (event.verb == "job") {
      begin(event);
    } else if (event.verb == "interrupt") {
      supervisor_->on_interrupt(event.signal(), now);
    } else if (event.verb == "forward") {
      supervisor_->forward(event.signal());
    } else if (event.verb == "join") {
      if (supervisor_->on_join({event.integer("node"), "host", event.integer("ranks")}, now))
        has_refused_ = true;
    } else if (event.verb == "leave") {
      supervisor_->on_node_interrupted(event.integer("node"), event.signal(), now);
    } else if (event.verb == "lost") {
      supervisor_->on_node_lost(event.integer("node"), "gone", now);
    } else if (event.verb == "broken") {
      supervisor_->on_node_broken(event.integer("node"), "gone", now);
    } else {
      supervisor_->on_report(event.integer("node"), report_for(event), now);
    }
  }

  void begin(const Event& event) {
    SupervisorOptions options{.max_restarts = event.integer("restarts"),
                              .timeouts = {.grace = from_seconds(event.number("grace", 30))}};
    if (event.integer("hang") > 0) {
      options.hangs = {std::chrono::seconds(event.integer("hang")), event.integer("learns") == 1,
                       event.integer("ends", 1) == 1};
    }
    if (event.integer("every") > 0)
      options.hangs.interval = std::chrono::seconds(event.integer("every"));
    const int nodes = event.integer("nodes", 1);
    options.membership = {.min_nodes = event.integer("min", nodes),
                          .max_nodes = event.integer("max", nodes),
                          .nodes_can_return = event.integer("max", nodes) > 1};
    supervisor_ = std::make_unique<Supervisor>(options, now);
    for (int node = 0; node < nodes; ++node)
      supervisor_->on_join({node, "host", event.integer("ranks")}, now);
  }

  Time deadline() const override { return supervisor_->deadline(); }
  void tick() override { supervisor_->on_tick(now); }

  NodeReport report_for(const Event& event) const {
    const int attempt = event.integer("attempt", attempt_);
    if (event.verb == "quiet") return NodeQuiet{attempt};
    if (event.verb == "ready") {
      const int step = event.integer("step");
      return SnapshotReport(runtime::SnapshotReady{
          attempt, {"series", step}, step, 1, event.integer("of"), event.integer("save") == 1});
    }
    if (event.verb == "saved" || event.verb == "unsaved") {
      return SnapshotReport(runtime::SaveEnded{event.integer("ticket"), event.verb == "saved",
                                               event.text("warning"), event.text("folder")});
    }
    if (event.verb == "paused") return RankPaused{attempt, event.integer("rank"), event.signal()};
    if (event.verb == "progress" || event.verb == "stacks") {
      RanksInspected report{attempt, event.verb == "stacks" ? Depth::kStacks : Depth::kCollectives};
      for (const std::string& idle : split(event.text("idle"), ',')) {
        report.ranks.push_back({static_cast<int>(report.ranks.size()), std::stod(idle)});
        report.ranks.back().is_training = event.integer("training", 1) == 1;
        report.ranks.back().is_attended = event.integer("attended") == 1;
      }
      return report;
    }
    const RankEnd end{.exit_code = event.integer("code"),
                      .signal = event.signal(),
                      .start_error = event.text("start_error"),
                      .stderr_tail = event.text("stderr")};
    if (event.verb == "failing") return RankFailing{attempt, event.integer("rank"), end};
    if (event.verb == "recovered") return RankFailing{attempt, event.integer("rank")};
    EXPECT_EQ(event.verb, "exit");
    return RankEnded{attempt, event.integer("rank"), end};
  }

  std::vector<std::string> take_actions() override {
    std::vector<std::string> lines = scenario::describe_each(
        supervisor_->take_actions(),
        Overloaded{[](const Command& order) {
                     return strf("node {}: {}", order.node, describe_command(order.command));
                   },
                   [](const ResetStore&) { return std::string("empty the store"); },
                   [](const Say&) { return std::string("tell the user"); },
                   [&](const Record& record) {
                     attempt_ = record.attempt;
                     return std::string();
                   },
                   [](const Dismiss& dismiss) { return strf("node {}: dismiss", dismiss.node); },
                   [](const Finish& finish) { return describe_verdict(finish.verdict); }});
    if (std::exchange(has_refused_, false)) lines.insert(lines.begin(), "refuse");
    return lines;
  }

  std::unique_ptr<Supervisor> supervisor_;
  int attempt_ = 0;
  bool has_refused_ = false;
};

TEST(Supervisor, PlaysItsScenarios) {
  scenario::expect_all_play_as_written<SupervisorStory>("supervisor");
}

}  // namespace
}  // namespace dtrain::launch
