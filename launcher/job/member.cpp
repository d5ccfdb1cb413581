#include "launcher/job/member.h"

#include <algorithm>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/agent/agent.h"
#include "launcher/job/frontend.h"
#include "launcher/job/member_core.h"
#include "launcher/network/dialer.h"
#include "launcher/network/protocol.h"
#include "launcher/supervisor/admission.h"
#include "runtime/wire.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

/// Of the launcher's addresses, the one that ssh came from is the likeliest to work.
std::vector<std::string> order_candidates(std::vector<std::string> addresses,
                                          const Environment& environment) {
  // Every Docker host has the same bridge address. Having all of them means being that machine.
  const auto is_also_ours = [](const std::string& address) {
    return !interface_of(address).empty();
  };
  if (std::ranges::all_of(addresses, is_also_ours))
    return addresses.size() == 1 ? addresses : std::vector<std::string>{"127.0.0.1"};
  std::erase_if(addresses, is_also_ours);
  const std::string connection = value_of(environment, "SSH_CONNECTION");
  std::ranges::stable_partition(
      addresses, [&](const std::string& address) { return connection.starts_with(address + " "); });
  return addresses;
}

DialOptions dial_options(const Job& job, const AgentSpec* spec) {
  const Rendezvous& rendezvous = job.rendezvous();
  DialOptions options{{rendezvous.host},
                      rendezvous.port,
                      rendezvous.secret,
                      "",
                      from_seconds(rendezvous.join_timeout)};
  if (spec != nullptr) {
    options.hosts = order_candidates(spec->coordinator_addresses, job.machine.environment);
    options.patience = 0s;
  } else if (const std::string& own = job.options().local_addr; !own.empty()) {
    const std::vector<std::string> addresses = resolve_host(own);
    if (addresses.empty() || interface_of(addresses[0]).empty()) {
      throw InputError(
          strf("--local-addr is {}, which is not an address of this machine", in_quotes(own)));
    }
    options.source_address = addresses[0];
  }
  return options;
}

member::Core::Options core_options(const Job& job, const DialOptions& dial, bool came_through_ssh) {
  return {{protocol::identity_of(job.request), job.machine.host, job.ranks,
           job.rendezvous().node_rank, came_through_ssh},
          strf("{} port {}", printable(join(dial.hosts, " or ")), dial.port),
          from_seconds(job.rendezvous().heartbeat_timeout)};
}

/// Connects member::Core to the coordinator, the agent, signals, time and the run directory.
class Member {
 public:
  Member(const KeeperProcess& keeper, Job job, const AgentSpec* spec)
      : keeper_(keeper),
        job_(std::move(job)),
        dial_(dial_options(job_, spec)),
        core_(core_options(job_, dial_, spec != nullptr)),
        frontend_(job_.options(), frontend_callbacks()),
        dialer_(frontend_.io(), dial_, dialer_callbacks()),
        alarm_(frontend_.io()) {
    if (spec != nullptr) frontend_.console().stand_in_for(spec->terminals);
    for (const std::string& note : job_.notes) say(note);
    job_.on_under_way();
  }

  Verdict run() { return frontend_.run(); }

 private:
  void say(const std::string& message) { frontend_.console().say(message); }

  Frontend::Callbacks frontend_callbacks() {
    return {.on_interrupt =
                [this](int signal) {
                  core_.on_interrupt(signal, Clock::now());
                  act();
                },
            .on_signal_for_ranks =
                [this](int signal) {
                  if (agent_) agent_->execute(SignalRanks{.signal = signal});
                },
            .on_resize = [this] { agent_ ? agent_->follow_terminal_size() : void(); }};
  }

  Dialer::Callbacks dialer_callbacks() {
    return {.on_waiting =
                [this](const std::string& why) {
                  say(strf("waiting for the coordinator at {}: {}", core_.coordinator(), why));
                },
            .on_ready =
                [this] {
                  core_.on_connected(Clock::now());
                  act();
                },
            .on_message =
                [this](std::string_view bytes) {
                  if (!core_.on_message(wire::decode<protocol::ToAgent>(bytes), Clock::now()))
                    throw wire::MalformedMessage();
                  act();
                },
            .on_closed =
                [this](const Link::Closure& closure) {
                  core_.on_closed(closure.reason, closure.is_final);
                  act();
                }};
  }

  // An action can cause a report at once, whose own actions must wait their turn.
  void act() {
    if (std::exchange(is_acting_, true)) return;
    for (std::vector<member::Action> actions; !(actions = core_.take_actions()).empty();) {
      for (const member::Action& action : actions)
        std::visit([this](const auto& one) { perform(one); }, action);
    }
    is_acting_ = false;
    alarm_.set(core_.deadline(), [this] {
      core_.on_tick(Clock::now());
      act();
    });
  }

  void perform(const protocol::ToCoordinator& message) {
    dialer_.link().send(wire::encode(message));
  }

  void perform(const NodeCommand& command) {
    if (const auto* const start = std::get_if<StartRanks>(&command))
      last_attempt_ = start->placement.attempt;
    agent_->execute(command);
  }

  void perform(const member::Join& join) {
    const protocol::Welcome& welcome = join.welcome;
    job_.run_id = welcome.run_id;
    job_.request.options.max_restarts = welcome.max_restarts;
    // The run directory is the coordinator's. This node has its own only where the user gave it
    // another.
    const fs::path& asked = job_.options().run_dir;
    const bool has_own =
        welcome.run.directory.empty() || (!asked.empty() && asked != welcome.run.directory);
    try {
      if (has_own) record_.emplace(job_, [this](const std::string& message) { say(message); });
      job_.paths = record_ ? record_->paths() : guest_paths(job_, welcome.run);
    } catch (const InputError& error) {
      return core_.on_broken(error.what(), kExitBadInput, Clock::now());
    }
    admission_.emplace(record_ && record_->earlier().exist, job_.kind == Job::Kind::kWorker);
    // The run directory's copy may not be on this machine, or may name another data path.
    if (job_.kind == Job::Kind::kWorker)
      job_.paths.config = config_.emplace("dtrain-config", job_.request.config_yaml).path();

    const SocketEnds& ends = dialer_.link().ends();
    agent_.emplace(frontend_.io(), keeper_, frontend_.console(), job_,
                   Reach{ends.peer, dial_.port, ends.local},
                   Agent::Callbacks{[this](const NodeReport& report) { on_report(report); },
                                    [this](const std::string& reason) {
                                      core_.on_broken(reason, EXIT_FAILURE, Clock::now());
                                      act();
                                    }});
  }

  void on_report(const NodeReport& report) {
    if (const auto* const started = std::get_if<RankStarted>(&report);
        started != nullptr && record_) {
      record_->append(
          Record{"worker_started",
                 started->attempt,
                 {{"rank", started->rank}, {"pid", started->pid}, {"host", job_.machine.host}}});
    }
    if (admission_->on_report(report) && record_) record_->accept();
    core_.on_report(report);
    act();
  }

  void perform(const member::RunUntil& lease) {
    if (agent_) agent_->run_no_longer_than(lease.deadline);
  }

  void perform(const member::ReleaseOutput& /*release*/) {
    if (agent_) agent_->release_output();
  }

  void perform(const member::Say& message) { say(message.text); }

  void perform(const member::End& end) {
    perform(member::RunUntil{Clock::now()});
    perform(member::ReleaseOutput{});
    if (end.verdict.is_refused && last_attempt_) remove_logs(job_.paths, *last_attempt_);
    if (end.verdict.is_refused && record_) record_->withdraw();
    if (record_) record_->write_summary(end.verdict);
    frontend_.end(end.verdict, record_ ? &*record_ : nullptr);
  }

  const KeeperProcess& keeper_;
  Job job_;
  DialOptions dial_;
  member::Core core_;
  Frontend frontend_;
  Dialer dialer_;
  Alarm alarm_;
  std::optional<RunRecord> record_;
  std::optional<Admission> admission_;
  std::optional<MemoryFile> config_;
  std::optional<Agent> agent_;
  std::optional<int> last_attempt_;
  bool is_acting_ = false;
};

}  // namespace

Verdict run_member(const KeeperProcess& keeper, Job job, const AgentSpec* spec) {
  return Member(keeper, std::move(job), spec).run();
}

}  // namespace dtrain::launch
