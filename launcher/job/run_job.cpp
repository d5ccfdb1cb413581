#include "launcher/job/run_job.h"

#include <csignal>

#include "dtrain/overloaded.h"
#include "dtrain/text.h"
#include "launcher/agent/agent.h"
#include "launcher/job/run_record.h"
#include "launcher/job/signal_watcher.h"
#include "launcher/supervisor/supervisor.h"
#include "rendezvous/store_server.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

constexpr NodeId kThisNode = 0;

store::ServerOptions store_options(const LaunchOptions& options) {
  if (options.standalone) return {};
  return {.host = options.master_addr, .port = static_cast<std::uint16_t>(options.master_port)};
}

// On one node nothing needs to leave loopback, and the host's own name need not resolve.
StoreRoute local_route(const store::ServerOptions& options, std::uint16_t port) {
  return {.address = options.host, .port = port, .interface = "lo"};
}

SupervisorOptions supervisor_options(const Job& job) {
  return {.nodes = {{kThisNode, job.machine.host, job.ranks}},
          .max_restarts = static_cast<int>(job.options().max_restarts),
          .timeouts = {.grace = from_seconds(job.options().shutdown_timeout)}};
}

/// Connects the supervisor to the world: the store, the agent, signals, time and the run directory.
class Coordinator {
 public:
  Coordinator(const KeeperProcess& keeper, Job job)
      : job_(std::move(job)),
        console_(io_),
        signals_(io_, {SIGTERM, SIGINT, SIGHUP, SIGQUIT},
                 [this](int signal) { on_signal(signal); }),
        store_(io_, with_log(store_options(job_.options()))),
        record_(job_, [this](const std::string& message) { console_.say(message); }),
        agent_(io_, keeper, console_, job_,
               local_route(store_options(job_.options()), store_.port()),
               {.on_report =
                    [this](const NodeReport& report) {
                      supervisor_.on_report(kThisNode, report, Clock::now());
                      act();
                    },
                .on_broken =
                    [this](const std::string& reason) {
                      supervisor_.on_node_lost(kThisNode, reason, Clock::now());
                      act();
                    }}),
        supervisor_(supervisor_options(job_)),
        alarm_(io_) {
    job_.paths = record_.paths();
  }

  Verdict run() {
    supervisor_.start(Clock::now());
    act();
    io_.run();
    return verdict_.value_or(Verdict{});
  }

 private:
  store::ServerOptions with_log(store::ServerOptions options) {
    options.log = [this](const std::string& message) { console_.say(message); };
    return options;
  }

  void on_signal(int signal) {
    was_signalled_ = true;
    if (verdict_) return flush_and_end();
    supervisor_.on_interrupt(signal, Clock::now());
    act();
  }

  // An action can cause a report at once, whose own actions must wait their turn.
  void act() {
    if (std::exchange(acting_, true)) return;
    for (Actions actions; !(actions = supervisor_.take_actions()).empty();) {
      for (const Action& action : actions) perform(action);
    }
    acting_ = false;
    alarm_.set(supervisor_.deadline(), [this] {
      supervisor_.on_tick(Clock::now());
      act();
    });
  }

  void perform(const Action& action) {
    std::visit(Overloaded{[this](const Command& order) { agent_.execute(order.command); },
                          [this](const ResetStore&) { store_.reset(); },
                          [this](const Say& say) { console_.say(say.text); },
                          [this](const Record& record) { record_.append(record); },
                          [this](const Finish& finish) { conclude(finish.verdict); }},
               action);
  }

  void conclude(const Verdict& verdict) {
    verdict_ = verdict;
    agent_.release_ranks();
    record_.write_summary(verdict);
    if (verdict.failure) console_.say(describe(*verdict.failure, verdict.restarts));
    flush_and_end();
  }

  // After success the reader may take its time, as with any program in a pipeline. Otherwise
  // someone is waiting for the exit status.
  void flush_and_end() {
    const bool failed = verdict_ && verdict_->failure;
    std::optional<Duration> patience;
    if (failed)
      patience = std::clamp<Duration>(from_seconds(job_.options().shutdown_timeout), 1s, 10s);
    if (was_signalled_) patience = 1s;
    console_.flush(patience, [this, failed] {
      if (!failed && !console_.has_lost_output()) record_.remove_if_temporary();
      io_.stop();
    });
  }

  Job job_;
  asio::io_context io_{1};
  Console console_;
  SignalWatcher signals_;
  store::Server store_;
  RunRecord record_;
  Agent agent_;
  Supervisor supervisor_;
  Alarm alarm_;
  std::optional<Verdict> verdict_;
  bool acting_ = false;
  bool was_signalled_ = false;
};

}  // namespace

Verdict run_job(Job job) {
  const KeeperProcess keeper;
  raise_descriptor_limit();  // after the fork, so that the ranks keep the user's limit
  return Coordinator(keeper, std::move(job)).run();
}

std::string describe_job(Job job) {
  job.paths = preview_paths(job);
  const store::ServerOptions store = store_options(job.options());
  std::string text =
      store.port == 0 ? "# MASTER_PORT=0 stands for the free port that the store will take.\n" : "";
  for (int rank = 0; rank < job.ranks; ++rank) {
    text +=
        describe(plan_rank(job, {.world_size = job.ranks}, local_route(store, store.port), rank));
  }
  return text;
}

}  // namespace dtrain::launch
