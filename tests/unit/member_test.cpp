#include "launcher/role/member.h"

#include "tests/unit/scenario.h"

namespace dtrain::launch::member {
namespace {

using scenario::Event;

class MemberStory final : public scenario::Story {
  void tell(const Event& event) override {
    const auto receive = [&](const protocol::ToAgent& message) {
      is_malformed_ = !core_.on_message(message, now);
    };
    const Verdict stopped{.status = Verdict::Status::kStopped, .exit_code = 143};
    const std::map<std::string, std::function<void()>> verbs{
        {"member",
         [&] {
           now = {};
           core_ = Core(
               {{.came_through_ssh = event.integer("ssh") == 1}, "", std::chrono::seconds(10)});
         }},
        {"connected", [&] { core_.on_connected("", now); }},
        {"welcome",
         [&] {
           receive(protocol::Welcome{
               .job = {.state = {.takeover = event.integer("restart_left") == 1
                                                 ? JobState::Takeover::kCostsRestart
                                                 : JobState::Takeover::kNone}},
               .heartbeat_timeout = 10});
         }},
        {"refusal", [&] { receive(protocol::Refusal{}); }},
        {"pong",
         [&] {
           receive(protocol::Pong{from_seconds(event.number("sent", 0)).count(),
                                  from_seconds(event.number("term", 8)).count(),
                                  event.integer("first")});
         }},
        {"command", [&] { receive(NodeCommand(StartRanks{})); }},
        {"notice", [&] { receive(protocol::Notice{}); }},
        {"farewell", [&] { receive(protocol::Farewell{stopped}); }},
        {"closed", [&] { core_.on_closed("", event.integer("final") == 1, now); }},
        {"report", [&] { core_.on_report(NodeQuiet{}); }},
        {"broken", [&] { core_.on_broken("", 1, now); }},
        {"interrupt", [&] { core_.on_interrupt(event.signal(), now); }},
        {"freeze", [&] { now += from_seconds(event.number("seconds", 0)); }}};
    verbs.at(event.verb)();
  }

  Time deadline() const override { return core_.deadline(); }
  void tick() override { core_.on_tick(now); }

  std::vector<std::string> take_actions() override {
    using Text = std::string;
    if (std::exchange(is_malformed_, false)) return {"malformed"};
    const std::array<const char*, std::variant_size_v<protocol::ToCoordinator>> messages{
        "hello", "ping", "report", "interrupted", "broken"};
    return scenario::describe_each(
        core_.take_actions(),
        Overloaded{[&](const protocol::ToCoordinator& one) {
                     return strf("send {}", messages.at(one.index()));
                   },
                   [](const NodeCommand&) { return Text("execute"); },
                   [](const CarryFile&) { return Text("carry"); },
                   [](const Join&) { return Text("join"); },
                   [](const RunUntil& one) {
                     return strf("run until {:g} s", to_seconds(one.deadline.time_since_epoch()));
                   },
                   [](const ReleaseOutput&) { return Text("release the output"); },
                   [](const Say&) { return Text("tell the user"); },
                   [](const Orphaned& one) {
                     const bool saw_it = one.handover && one.handover->succession.saw_it_end;
                     return strf("look for the next coordinator{}",
                                 saw_it ? ", having seen this one end" : "");
                   },
                   [](const End& one) {
                     return strf("end {} exit={}", name_of(one.verdict.status),
                                 one.verdict.exit_code);
                   }});
  }

  Core core_{{}};
  bool is_malformed_ = false;
};

TEST(Member, PlaysItsScenarios) { scenario::expect_all_play_as_written<MemberStory>("member"); }

}  // namespace
}  // namespace dtrain::launch::member
