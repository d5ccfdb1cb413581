// Runs the failure stories in tests/scenarios/. In each, a line is an event for the supervisor, and
// the indented lines under it are what the supervisor must then do.
#include <sstream>

#include "dtrain/config/scalar.h"
#include "dtrain/overloaded.h"
#include "dtrain/signals.h"
#include "dtrain/text.h"
#include "launcher/supervisor/supervisor.h"
#include "tests/support.h"

namespace dtrain::launch {
namespace {

/// `verb key=value key="a value"`.
class Event {
 public:
  explicit Event(const std::string& line) {
    std::istringstream words(line);
    words >> verb;
    for (std::string key; std::getline(words >> std::ws, key, '=');)
      words >> std::quoted(fields_[key]);
  }

  std::string text(const std::string& key) const {
    return fields_.contains(key) ? fields_.at(key) : "";
  }
  double number(const std::string& key, double fallback) const {
    return config::parse_number(text(key)).value_or(fallback);
  }
  int integer(const std::string& key, int fallback = 0) const {
    return static_cast<int>(number(key, fallback));
  }
  int signal() const { return signal_number(text("signal")).value_or(0); }

  std::string verb;

 private:
  std::map<std::string, std::string> fields_;
};

std::string describe_command(const NodeCommand& command) {
  return std::visit(
      Overloaded{[](const StartRanks& start) {
                   return strf("start attempt {} from rank {} of {}", start.placement.attempt,
                               start.placement.first_rank, start.placement.world_size);
                 },
                 [](const SignalRanks& order) { return "pass on " + signal_name(order.signal); },
                 [](const InspectRanks& order) {
                   return std::string(order.with_stacks ? "collect stacks" : "report progress");
                 },
                 [](const StopRanks& stop) { return "stop with " + signal_name(stop.signal); },
                 [](const KillRanks&) { return std::string("kill"); }},
      command);
}

std::string describe_verdict(const Verdict& verdict) {
  std::string text = strf("finish {} exit={} restarts={}", name_of(verdict.status),
                          verdict.exit_code, verdict.restarts);
  if (const auto& failure = verdict.failure)
    text += strf(" cause={} kind={}", failure->rank.value_or(-1), name_of(failure->kind));
  return text;
}

class Story {
 public:
  /// The lines that belong under `line`.
  std::string play(const std::string& line) {
    const Event event(line);
    transcript_.clear();
    if (event.verb == "job") {
      begin(event);
    } else if (event.verb == "wait") {
      wait(from_seconds(event.number("seconds", 0)));
    } else if (event.verb == "interrupt") {
      supervisor_->on_interrupt(event.signal(), now_);
    } else if (event.verb == "forward") {
      supervisor_->forward(event.signal());
    } else if (event.verb == "join") {
      if (supervisor_->on_join({event.integer("node"), "host", event.integer("ranks")}, now_))
        transcript_ += "  refuse\n";
    } else if (event.verb == "leave") {
      supervisor_->on_node_interrupted(event.integer("node"), event.signal(), now_);
    } else if (event.verb == "lost") {
      supervisor_->on_node_lost(event.integer("node"), "gone", now_);
    } else {
      supervisor_->on_report(event.integer("node"), report_for(event), now_);
    }
    note_actions("");
    return transcript_;
  }

 private:
  void begin(const Event& event) {
    SupervisorOptions options{.max_restarts = event.integer("restarts"),
                              .timeouts = {.grace = from_seconds(event.number("grace", 30))}};
    if (event.integer("hang") > 0)
      options.timeouts.hang = std::chrono::seconds(event.integer("hang"));
    const int nodes = event.integer("nodes", 1);
    options.membership = {.min_nodes = event.integer("min", nodes),
                          .max_nodes = event.integer("max", nodes),
                          .nodes_can_return = event.integer("max", nodes) > 1};
    supervisor_ = std::make_unique<Supervisor>(options, now_);
    for (int node = 0; node < nodes; ++node)
      supervisor_->on_join({node, "host", event.integer("ranks")}, now_);
  }

  void wait(Duration duration) {
    const Time start = now_;
    while (supervisor_->deadline() <= start + duration) {
      now_ = supervisor_->deadline();
      supervisor_->on_tick(now_);
      note_actions(strf("after {:g} s: ", to_seconds(now_ - start)));
    }
    now_ = start + duration;
  }

  NodeReport report_for(const Event& event) const {
    const int attempt = event.integer("attempt", attempt_);
    if (event.verb == "quiet") return NodeQuiet{attempt};
    if (event.verb == "paused") return RankPaused{attempt, event.integer("rank"), event.signal()};
    if (event.verb == "progress" || event.verb == "stacks") {
      RanksInspected report{attempt, event.verb == "stacks"};
      for (const std::string& idle : split(event.text("idle"), ',')) {
        report.ranks.push_back({static_cast<int>(report.ranks.size()), std::stod(idle)});
      }
      return report;
    }
    EXPECT_EQ(event.verb, "exit");
    return RankEnded{attempt,
                     event.integer("rank"),
                     {.exit_code = event.integer("code"),
                      .signal = event.signal(),
                      .start_error = event.text("start_error"),
                      .stderr_tail = event.text("stderr")}};
  }

  // The wording of messages is left free to change.
  void note_actions(const std::string& when) {
    const auto note = [&](const std::string& text) { transcript_ += strf("  {}{}\n", when, text); };
    for (const Action& action : supervisor_->take_actions()) {
      std::visit(
          Overloaded{[&](const Command& order) {
                       note(strf("node {}: {}", order.node, describe_command(order.command)));
                     },
                     [&](const ResetStore&) { note("empty the store"); },
                     [&](const Say&) { note("tell the user"); },
                     [&](const Record& record) { attempt_ = record.attempt; },
                     [&](const Dismiss& dismiss) { note(strf("node {}: dismiss", dismiss.node)); },
                     [&](const Finish& finish) { note(describe_verdict(finish.verdict)); }},
          action);
    }
  }

  std::unique_ptr<Supervisor> supervisor_;
  Time now_;
  int attempt_ = 0;
  std::string transcript_;
};

std::vector<fs::path> scenario_files() {
  const fs::directory_iterator folder(fs::path(DTRAIN_SOURCE_DIR) / "tests/scenarios");
  return {begin(folder), end(folder)};
}

class Scenario : public testing::TestWithParam<fs::path> {};

TEST_P(Scenario, PlaysAsWritten) {
  const std::string written = read_file(GetParam());
  Story story;
  std::string played;
  for (const std::string& line : split(trim(written), '\n')) {
    if (line.starts_with("  ")) continue;
    played += line + '\n';
    if (!line.empty() && !line.starts_with('#')) played += story.play(line);
  }
  EXPECT_EQ(played, written);
}

INSTANTIATE_TEST_SUITE_P(, Scenario, testing::ValuesIn(scenario_files()),
                         [](const auto& file) { return file.param.stem().string(); });

}  // namespace
}  // namespace dtrain::launch
