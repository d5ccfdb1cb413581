#include <sys/wait.h>

#include "launcher/process/keeper_core.h"
#include "tests/unit/scenario.h"

namespace dtrain::launch::keeper {
namespace {

using scenario::Event;

std::string describe_report(const Report& report) {
  return std::visit(
      Overloaded{
          [](const Started& one) { return strf("rank {} started", one.local_rank); },
          [](const NotStarted& one) { return strf("rank {} cannot start", one.local_rank); },
          [](const Exited& one) { return strf("rank {} exited", one.local_rank); },
          [](const Paused& one) { return strf("rank {} paused", one.local_rank); },
          [](const SignalHeld& one) { return strf("rank {} has no handler", one.local_rank); },
          [](const TemplateGone& one) {
            return strf("template gone, had worked: {}", one.had_worked);
          },
          [](const Leftovers&) { return std::string("leftovers"); },
          [](const StillWriting& one) {
            return (one.local_rank < 0 ? "a leftover" : strf("rank {}", one.local_rank)) +
                   " is still writing";
          },
          [](const Quiet&) { return std::string("quiet"); }},
      report);
}

const std::map<std::string, Work> kWork{{"none", Work::kNone},
                                        {"wrote_earlier", Work::kWroteEarlier},
                                        {"computes", Work::kComputes},
                                        {"writes", Work::kWrites}};

class KeeperStory final : public scenario::Story {
  void tell(const Event& event) override {
    const int rank = event.integer("rank");
    const int pid = event.integer("pid");
    const std::map<std::string, std::function<void()>> verbs{
        {"keeper",
         [&] {
           std::tie(core_, work_, writers_) =
               std::tuple(Core(), decltype(work_)(), std::set<pid_t>());
         }},
        {"lingers", [&] { core_.on_request(Lingers{rank, event.integer("done") == 0}, now); }},
        {"does",
         [&] {
           work_[pid] = {kWork.at(event.text("work")), from_seconds(event.number("nap", 0))};
         }},
        {"template", [&] { core_.on_request(StartTemplate{}, now); }},
        {"start", [&] { core_.on_request(Start{0, rank}, now); }},
        {"standby", [&] { core_.on_request(StartStandby{{1, rank}}, now); }},
        {"standby-spawned", [&] { core_.on_standby_spawned(rank, pid); }},
        {"drop", [&] { core_.on_request(DropStandby{rank}, now); }},
        {"signal",
         [&] { core_.on_request(Signal{event.signal(), event.integer("held") == 1}, now); }},
        {"stop",
         [&] { core_.on_request(Stop{0, event.signal(), event.integer("success") == 1}, now); }},
        {"kill", [&] { core_.on_request(Kill{}, now); }},
        {"lease",
         [&] {
           const Time end = now + from_seconds(event.number("seconds", 0));
           core_.on_request(Deadline{end.time_since_epoch().count(), event.integer("first"),
                                     from_seconds(8).count()},
                            now);
         }},
        {"agent-gone", [&] { core_.on_agent_gone(now); }},
        {"spawned", [&] { core_.on_spawned(rank, pid); }},
        {"not-spawned", [&] { core_.on_not_spawned(rank, ENOENT); }},
        {"ready", [&] { core_.on_template_ready(); }},
        {"forked", [&] { EXPECT_TRUE(core_.on_forked(pid)); }},
        {"refused", [&] { core_.on_template_gone(""); }},
        {"exit", [&] { core_.on_child_status(pid, W_EXITCODE(1, 0)); }},
        {"pause", [&] { core_.on_child_status(pid, W_STOPCODE(SIGSTOP)); }},
        {"resume", [&] { core_.on_child_status(pid, __W_CONTINUED); }},
        {"taken", [&] { core_.on_signal_taken(pid, event.signal()); }},
        {"reaped", [&] { core_.on_reaped(event.integer("children") > 0); }}};
    verbs.at(event.verb)();
  }

  Time deadline() const override { return core_.deadline(); }
  void tick() override { core_.on_tick(now); }

  std::vector<std::string> take_actions() override {
    std::vector<Action> actions = core_.take_actions();
    if (std::erase_if(actions, [](const Action& one) {
          return std::holds_alternative<LookForWrites>(one);
        }) > 0) {
      core_.on_looked(work_, now);
      std::ranges::move(core_.take_actions(), std::back_inserter(actions));
    }
    return scenario::describe_each(
        actions,
        Overloaded{
            [](const Report& report) { return "report: " + describe_report(report); },
            [](const LoadTemplate&) { return std::string("load the template"); },
            [](const DropTemplate&) { return std::string("drop the template"); },
            [](const Spawn& one) { return strf("spawn rank {}", one.local_rank); },
            [](const SpawnStandby& one) {
              return strf("spawn a standby for rank {}", one.local_rank);
            },
            [](const KillChild& one) { return strf("kill {}", one.pid); },
            [](const Fork& one) { return strf("fork rank {}", one.local_rank); },
            [](const SendSignal& one) {
              return strf("send {} to {}", signal_name(one.signal), one.pid);
            },
            [](const OfferSignal& one) {
              return strf("offer {} to {}", signal_name(one.signal), one.pid);
            },
            [](const StopGroup& one) {
              return strf("stop group {} with {}", one.leader, signal_name(one.signal));
            },
            [this](const Sweep& one) {
              // The sweep is repeated at each look.
              if (one.writers.empty())
                return strf("sweep, sparing {}", count_of(std::ssize(one.spared), "group"));
              if (std::exchange(writers_, one.writers) == one.writers) return std::string();
              return strf("sweep, sparing {} and {}", count_of(std::ssize(one.spared), "group"),
                          count_of(std::ssize(one.writers), "writer"));
            },
            [](const LookForWrites&) { return std::string(); },
            [](const KillChildren&) { return std::string("kill the children"); },
            [](const SignalAll& one) { return strf("send {} to all", signal_name(one.signal)); },
            [](const Exit&) { return std::string("exit"); }});
  }

  Core core_;
  std::map<pid_t, Seen> work_;
  std::set<pid_t> writers_;
};

TEST(Keeper, PlaysItsScenarios) { scenario::expect_all_play_as_written<KeeperStory>("keeper"); }

}  // namespace
}  // namespace dtrain::launch::keeper
