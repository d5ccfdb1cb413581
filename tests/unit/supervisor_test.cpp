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

std::string describe_copy_command(const runtime::CopyCommand& command) {
  using namespace runtime;
  return std::visit(
      Overloaded{
          [](const ListHoldings& one) { return strf("list holdings as ticket {}", one.ticket); },
          [](const CopySnapshot& one) {
            return strf("copy {} to node {} as ticket {}", one.id.number, one.to.host, one.ticket);
          },
          [](const CopyCheckpoint& one) {
            return strf("fetch checkpoint {} from node {} as ticket {}", one.checkpoint.step,
                        one.from.host, one.ticket);
          },
          [](const SaveFromCopies& one) {
            return strf("save {} from copies as ticket {}", one.snapshot.step, one.ticket);
          },
          [](const DropOlderCopies& one) { return strf("drop those before {}", one.id.number); },
          [](const DropCopy& one) { return strf("drop {}", one.id.number); }},
      command);
}

std::string describe_recoveries(const std::vector<runtime::Recovery>& recoveries) {
  std::string text;
  for (const auto& [folder, snapshot, checkpoint] : recoveries) {
    if (!snapshot) continue;
    text += strf(", from step {} on", snapshot->step);
    for (const auto& source : snapshot->sources) text += strf(" node {}", source.node.host);
  }
  return text;
}

std::string describe_command(const NodeCommand& command) {
  return std::visit(
      Overloaded{[](const StartRanks& start) {
                   return strf("start attempt {} from rank {} of {}{}{}", start.placement.attempt,
                               start.placement.first_rank, start.placement.world_size,
                               start.known_checkpoints.empty()
                                   ? ""
                                   : strf(", knowing of step {}",
                                          start.known_checkpoints.begin()->second.step),
                               describe_recoveries(start.recoveries));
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
                 [](const StandBy&) { return std::string("stand by"); },
                 [](const ExpectRestart&) { return std::string("expect a restart"); },
                 [](const OutsideAddress& outside) { return outside.address; },
                 [](const runtime::CopyCommand& order) { return describe_copy_command(order); },
                 [](const SnapshotCommand& order) { return describe_snapshot_command(order); }},
      command);
}

std::string describe_verdict(const Verdict& verdict) {
  std::string text = strf("finish {} exit={} restarts={}", name_of(verdict.status),
                          verdict.exit_code, verdict.restarts);
  if (const auto& failure = verdict.failure)
    text += strf(" cause={} kind={}", failure->rank.value_or(-1), name_of(failure->kind));
  if (!verdict.left_out.empty()) text += " without " + join(verdict.left_out, ", ");
  for (const LostSave& lost : verdict.lost_saves) text += strf(", having lost step {}", lost.step);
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
    } else if (event.verb == "abort") {
      supervisor_->on_mpi_abort(event.integer("rank"), event.integer("code"), now);
    } else if (event.verb == "join") {
      if (supervisor_->on_join({event.integer("node"), "host", event.integer("ranks")}, now))
        has_refused_ = true;
    } else if (event.verb == "return") {
      const Succession account{
          {JobState::Takeover::kCostsRestart, true, true, event.integer("next"),
           event.integer("restarts"), event.integer("of")},
          "",
          "",
          event.number("silent_for", 0),
          event.integer("saw_end") == 1};
      supervisor_->on_join({event.integer("node"), "host", 1}, now, &account);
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
    options.keeps_copies = event.integer("copies") == 1;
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
    if (event.verb == "writing") return StillWriting{attempt, "someone"};
    if (event.verb == "ready") {
      const int step = event.integer("step");
      return SnapshotReport(runtime::SnapshotReady{
          attempt, {"series", step}, step, 1, event.integer("of"), event.integer("save") == 1});
    }
    if (event.verb == "saved" || event.verb == "unsaved") {
      return SnapshotReport(runtime::SaveEnded{event.integer("ticket"), event.verb == "saved",
                                               event.text("warning"), event.text("folder"),
                                               !event.text("folder").empty()});
    }
    if (event.verb == "copied")
      return runtime::CopyReport(runtime::CopyEnded{event.integer("ticket"), event.text("problem"),
                                                    event.number("rest", 0)});
    if (event.verb == "holds") {
      runtime::Holdings holdings{event.integer("ticket"), {event.text("node"), 1}};
      // Each part is a step and a rank, as in 5:0. Node n runs rank n.
      for (const std::string& part : split(event.text("parts"), ',')) {
        const int step = std::stoi(part);
        holdings.parts.push_back({{"series", step},
                                  0,
                                  step,
                                  2,
                                  {std::stoi(split(part, ':').at(1))},
                                  part.ends_with(event.text("node"))});
      }
      return runtime::CopyReport(holdings);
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
                   [](const FinishMirror&) { return std::string("finish the mirror"); },
                   [](const Foretell& told) {
                     return "say that it will " + describe_verdict(told.verdict);
                   },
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
