#include "launcher/job/run_job.h"

#include <algorithm>
#include <csignal>

#include "dtrain/config/launch_syntax.h"
#include "dtrain/error.h"
#include "dtrain/overloaded.h"
#include "dtrain/text.h"
#include "launcher/agent/agent.h"
#include "launcher/job/run_record.h"
#include "launcher/job/signal_watcher.h"
#include "launcher/output/terminal_mode.h"
#include "launcher/supervisor/supervisor.h"
#include "rendezvous/store_server.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

constexpr NodeId kThisNode = 0;

store::ServerOptions store_options(const LaunchOptions& options) {
  if (options.standalone) return {};
  if (options.node_rank.value_or(0) > 0 ||
      (!options.nnodes.empty() && config::parse_node_range(options.nnodes).max > 1)) {
    throw InputError("--nnodes and --node-rank: dtrain runs a job on one node only");
  }
  config::Endpoint endpoint{options.master_addr, options.master_port.value_or(0)};
  if (!options.rdzv_endpoint.empty()) endpoint = config::parse_endpoint(options.rdzv_endpoint);
  if (endpoint.host.empty())
    endpoint.host = options.local_addr.empty() ? "127.0.0.1" : options.local_addr;
  return {.host = endpoint.host,
          .port = endpoint.port.value_or(options.rdzv_backend == "c10d" ? 29400 : 29500)};
}

std::vector<int> stopping_signals(const LaunchOptions& options) {
  std::vector<int> signals;
  std::ranges::transform(options.signals_to_handle, std::back_inserter(signals),
                         config::parse_signal);
  return signals;
}

std::vector<int> watched_signals(const LaunchOptions& options) {
  std::vector<int> signals = stopping_signals(options);
  signals.insert(signals.end(), {SIGUSR1, SIGUSR2, SIGWINCH});
  return signals;
}

// On one node nothing needs to leave loopback, and the host's own name need not resolve.
StoreRoute local_route(const store::ServerOptions& options, std::uint16_t port) {
  return {.address = options.host, .port = port, .interface = "lo"};
}

SupervisorOptions supervisor_options(const Job& job) {
  const LaunchOptions& options = job.options();
  if (options.stdin_rank >= job.ranks) {
    throw InputError(
        strf("--stdin-rank is {}, but the last rank is {}", *options.stdin_rank, job.ranks - 1));
  }
  return {
      .nodes = {{kThisNode, job.machine.host, job.ranks}},
      .max_restarts = static_cast<int>(options.max_restarts),
      .max_backoff = from_seconds(options.max_backoff),
      .timeouts = {.grace = from_seconds(options.shutdown_timeout),
                   .hang = options.hang_timeout ? std::optional(from_seconds(*options.hang_timeout))
                                                : std::nullopt}};
}

/// Connects the supervisor to the world: the store, the agent, signals, time and the run directory.
class Coordinator {
 public:
  Coordinator(const KeeperProcess& keeper, Job job)
      : job_(std::move(job)),
        supervisor_(supervisor_options(job_)),
        console_(io_),
        signals_(io_, watched_signals(job_.options()), [this](int signal) { on_signal(signal); }),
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
    if (std::ranges::count(stopping_signals(job_.options()), signal) > 0) {
      was_signalled_ = true;
      if (verdict_) return flush_and_end();
      supervisor_.on_interrupt(signal, Clock::now());
    } else if (signal == SIGWINCH) {
      agent_.follow_terminal_size();
    } else {
      supervisor_.forward(signal);
    }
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
    agent_.release_output();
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
  Supervisor supervisor_;
  asio::io_context io_{1};
  Console console_;
  SignalWatcher signals_;
  store::Server store_;
  RunRecord record_;
  Agent agent_;
  Alarm alarm_;
  std::optional<Verdict> verdict_;
  bool acting_ = false;
  bool was_signalled_ = false;
};

}  // namespace

Verdict run_job(Job job) {
  const TerminalModeGuard terminal_mode;
  const KeeperProcess keeper;
  raise_descriptor_limit();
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
