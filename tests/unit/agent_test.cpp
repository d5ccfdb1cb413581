#include "launcher/agent/agent_core.h"
#include "tests/unit/scenario.h"

namespace dtrain::launch::agent {
namespace {

using scenario::Event;

std::string describe_request(const keeper::Request& request) {
  return std::visit(
      Overloaded{[](const keeper::Signal& one) {
                   return strf("send {} to all{}", signal_name(one.signal),
                               one.needs_handler ? " that can take it" : "");
                 },
                 [](const keeper::Stop& one) { return "stop with " + signal_name(one.signal); },
                 [](const keeper::Kill&) { return std::string("kill"); },
                 [](const auto&) { return std::string("something else"); }},
      request);
}

std::string describe_report(const NodeReport& report) {
  return std::visit(
      Overloaded{[](const RankStarted& one) { return strf("rank {} started", one.rank); },
                 [](const RankPaused& one) { return strf("rank {} paused", one.rank); },
                 [](const RankEnded& one) {
                   return strf("rank {} ended with {}", one.rank, one.end.status());
                 },
                 [](const NodeQuiet&) { return std::string("quiet"); },
                 [](const auto&) { return std::string("something else"); }},
      report);
}

class AgentStory final : public scenario::Story {
  void tell(const Event& event) override {
    const int attempt = event.integer("attempt");
    const int rank = event.integer("local");
    const std::map<std::string, std::function<void()>> verbs{
        {"agent", [&] { core_ = Core({event.integer("forks") == 1}); }},
        {"start",
         [&] {
           core_.on_command(StartRanks{{.attempt = attempt, .first_rank = event.integer("first")}});
         }},
        {"signal", [&] { core_.on_command(SignalRanks{attempt, event.signal()}); }},
        {"inspect", [&] { core_.on_command(InspectRanks{attempt, event.depth()}); }},
        {"stop",
         [&] {
           core_.on_command(StopRanks{attempt, event.signal(), event.integer("failed") == 1});
         }},
        {"swallows", [&] { core_.on_sigterm_swallowed(); }},
        {"kill", [&] { core_.on_command(KillRanks{attempt}); }},
        {"save", [&] { core_.on_command(SnapshotCommand(runtime::SaveSnapshot{})); }},
        {"started", [&] { core_.on_report(keeper::Started{attempt, rank}); }},
        {"missing", [&] { core_.on_report(keeper::NotStarted{attempt, rank, ENOENT}); }},
        {"exited", [&] { core_.on_report(keeper::Exited{attempt, rank}); }},
        {"paused", [&] { core_.on_report(keeper::Paused{attempt, rank}); }},
        {"template-gone",
         [&] {
           core_.on_report(keeper::TemplateGone{attempt, "ended", event.integer("worked") == 1});
         }},
        {"stand-by", [&] { core_.on_command(StandBy{}); }},
        {"quiet", [&] { core_.on_report(keeper::Quiet{attempt}); }},
        {"asked", [&] { core_.on_asked(event.integer("probes") > 0, now); }},
        {"measured", [&] {
           core_.on_answers_measured(static_cast<std::size_t>(event.integer("bytes")),
                                     event.integer("all") == 1, now);
         }}};
    verbs.at(event.verb)();
  }

  Time deadline() const override { return core_.deadline(); }
  void tick() override { core_.on_tick(now); }

  std::vector<std::string> take_actions() override {
    using Text = std::string;
    return scenario::describe_each(
        core_.take_actions(),
        Overloaded{
            [](const Launch& one) {
              return Text(one.with_template ? "launch with a template" : "launch");
            },
            [](const keeper::Request& one) { return "keeper: " + describe_request(one); },
            [](const SnapshotCommand&) { return Text("pass on to the snapshots"); },
            [](const runtime::CopyCommand&) { return Text("pass on to the copies"); },
            [](const ExpectRestart&) { return Text("expect a restart"); },
            [](const OutsideAddress& one) { return one.address; },
            [](const WarmUp& one) {
              return Text(one.with_template ? "warm up a template" : "warm up");
            },
            [](const OrderStop& one) {
              return Text(one.order == StopOrder::kAtOnce ? "order: at once" : "order: save first");
            },
            [](const NodeReport& one) { return "report: " + describe_report(one); },
            [](const ReportExit& one) {
              return strf("examine local rank {}{}", one.local_rank,
                          one.may_be_for_memory ? "" : ", which we killed");
            },
            [](const AskProbes& one) { return "ask for " + scenario::name_of(one.depth); },
            [](const ForceStacks&) { return Text("signal those that are silent"); },
            [](const MeasureAnswers&) { return Text("measure the answers"); },
            [](const ProfileRanks&) { return Text("profile"); },
            [](const ReportProgress& one) { return "report: " + scenario::name_of(one.depth); },
            [](const ReleaseTemplate&) { return Text("release the template"); },
            [](const ReleaseRanks&) { return Text("release the ranks"); },
            [](const Say&) { return Text("tell the user"); }});
  }

  Core core_{{}};
};

TEST(Agent, PlaysItsScenarios) { scenario::expect_all_play_as_written<AgentStory>("agent"); }

}  // namespace
}  // namespace dtrain::launch::agent
