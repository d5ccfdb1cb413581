#include "launcher/job/member.h"

#include <algorithm>
#include <csignal>

#include "dtrain/error.h"
#include "dtrain/signals.h"
#include "dtrain/text.h"
#include "launcher/agent/agent.h"
#include "launcher/job/frontend.h"
#include "launcher/network/dialer.h"
#include "launcher/network/protocol.h"
#include "launcher/supervisor/lease.h"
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

class Member {
 public:
  Member(const KeeperProcess& keeper, Job job, const AgentSpec* spec)
      : keeper_(keeper),
        job_(std::move(job)),
        came_through_ssh_(spec != nullptr),
        dial_(dial_options(job_, spec)),
        frontend_(job_.options(),
                  {.on_interrupt = [this](int signal) { on_interrupt(signal); },
                   .on_signal_for_ranks =
                       [this](int signal) {
                         agent_ ? agent_->execute(SignalRanks{.signal = signal}) : void();
                       },
                   .on_resize = [this] { agent_ ? agent_->follow_terminal_size() : void(); }}),
        dialer_(frontend_.io(), dial_,
                {.on_waiting =
                     [this](const std::string& why) {
                       say(strf("waiting for the coordinator at {}: {}", coordinator(), why));
                     },
                 .on_ready = [this] { introduce(); },
                 .on_message =
                     [this](std::string_view bytes) {
                       if (!has_ended_)
                         std::visit([this](const auto& message) { handle(message); },
                                    wire::decode<protocol::ToAgent>(bytes));
                     },
                 .on_closed = [this](const Link::Closure& closure) { on_closed(closure); }}),
        ping_alarm_(frontend_.io()),
        lease_alarm_(frontend_.io()) {
    if (spec != nullptr) frontend_.console().stand_in_for(spec->terminals);
    for (const std::string& note : job_.notes) say(note);
    job_.on_under_way();
  }

  Verdict run() { return frontend_.run(); }

 private:
  void say(const std::string& message) { frontend_.console().say(message); }
  void send(const protocol::ToCoordinator& message) { dialer_.link().send(wire::encode(message)); }
  std::string coordinator() const {
    return strf("{} port {}", printable(join(dial_.hosts, " or ")), dial_.port);
  }

  void introduce() {
    asked_at_ = Clock::now();
    send(protocol::Hello{protocol::identity_of(job_.request), job_.machine.host, job_.ranks,
                         job_.rendezvous().node_rank, came_through_ssh_});
    lease_alarm_.set_in(from_seconds(job_.rendezvous().heartbeat_timeout),
                        [this] { on_closed({"it does not answer"}); });
  }

  void handle(const protocol::Welcome& welcome) {
    job_.run_id = welcome.run_id;
    job_.request.options.max_restarts = welcome.max_restarts;
    // The run directory is the coordinator's. This node has its own only where the user gave it
    // another.
    const fs::path& asked = job_.options().run_dir;
    const bool has_own = welcome.run_dir.empty() || (!asked.empty() && asked != welcome.run_dir);
    try {
      if (has_own) record_.emplace(job_, [this](const std::string& message) { say(message); });
      job_.paths = record_ ? record_->paths() : guest_paths(job_, welcome.run_dir);
    } catch (const InputError& error) {
      send(protocol::Broken{error.what()});
      return give_up(error.what(), kExitBadInput);
    }
    // The run directory's copy may not be on this machine, or may name another data path.
    if (job_.kind == Job::Kind::kWorker)
      job_.paths.config = config_.emplace("dtrain-config", job_.request.config_yaml).path();

    const SocketEnds& ends = dialer_.link().ends();
    agent_.emplace(frontend_.io(), keeper_, frontend_.console(), job_,
                   Reach{ends.peer, dial_.port, ends.local},
                   Agent::Callbacks{[this](const NodeReport& report) { on_report(report); },
                                    [this](const std::string& reason) {
                                      send(protocol::Broken{reason});
                                      give_up("this node is lost: " + reason, 1);
                                    }});
    lease_.emplace(from_seconds(welcome.heartbeat_timeout), asked_at_);
    watch_lease();
    ping();
  }

  void on_report(const NodeReport& report) {
    if (const auto* const started = std::get_if<RankStarted>(&report);
        started != nullptr && record_) {
      record_->append(
          {"worker_started",
           started->attempt,
           {{"rank", started->rank}, {"pid", started->pid}, {"host", job_.machine.host}}});
    }
    send(report);
  }

  void ping() {
    send(protocol::Ping{Clock::now().time_since_epoch().count()});
    ping_alarm_.set_in(lease_->ping_interval(), [this] { ping(); });
  }

  void handle(const protocol::Pong& pong) {
    if (!lease_) throw wire::MalformedMessage();
    lease_->renew(Time(Duration(pong.sent_at)));
    watch_lease();
  }

  void watch_lease() {
    agent_->run_no_longer_than(lease_->expiry());
    lease_alarm_.set(lease_->expiry(), [this] { on_closed({lease_expired()}); });
  }

  std::string lease_expired() const {
    return "no answer for " + format_seconds(to_seconds(lease_->term()));
  }

  void handle(const NodeCommand& command) {
    if (!lease_) throw wire::MalformedMessage();
    // After a freeze, a command may have waited in the socket while the job went on without us.
    if (Clock::now() >= lease_->expiry()) return on_closed({lease_expired()});
    agent_->execute(command);
  }

  void handle(const protocol::Refusal& refusal) {
    give_up(strf("the coordinator at {} refused this node: {}", coordinator(),
                 printable(refusal.reason)),
            kExitBadInput);
  }

  void handle(const protocol::Notice& notice) {
    if (!came_through_ssh_) say(printable(notice.text));
  }

  void handle(const protocol::Farewell& farewell) {
    const Verdict& verdict = farewell.verdict;
    if (agent_) agent_->release_output();
    if (!came_through_ssh_ && verdict.failure) say(describe(*verdict.failure, verdict.restarts));
    if (!came_through_ssh_ && verdict.status == Verdict::Status::kStopped &&
        !frontend_.was_interrupted()) {
      say(strf("the job was stopped by {} on another node", signal_name(verdict.exit_code - 128)));
    }
    end(verdict);
  }

  void on_closed(const Link::Closure& closure) {
    if (agent_)
      return give_up(strf("lost the coordinator at {} ({}); this node's ranks are killed",
                          coordinator(), closure.reason),
                     1);
    give_up(
        strf("cannot join the coordinator at {}: {}{}", coordinator(), closure.reason,
             came_through_ssh_ ? "; open that port, or name a reachable address with --master-addr"
                               : ""),
        closure.is_final ? kExitBadInput : 1);
  }

  void on_interrupt(int signal) {
    const Time now = Clock::now();
    const bool is_second_ctrl_c = interrupted_at_ && (signal == SIGINT || signal == SIGQUIT) &&
                                  now - *interrupted_at_ >= 20ms;
    if (!agent_ || is_second_ctrl_c)
      return end({.status = Verdict::Status::kStopped, .exit_code = 128 + signal});
    if (interrupted_at_) return;
    interrupted_at_ = now;
    say(strf("stopping on {}", signal_name(signal)));
    send(protocol::Interrupted{signal});
  }

  void give_up(const std::string& why, int exit_code) {
    if (has_ended_) return;
    say(why);
    const Failure failure{.kind = FailureKind::kRendezvous,
                          .rank = std::nullopt,
                          .host = job_.machine.host,
                          .how = why};
    end({.status = Verdict::Status::kFailed, .exit_code = exit_code, .failure = failure});
  }

  void end(const Verdict& verdict) {
    has_ended_ = true;
    ping_alarm_.cancel();
    lease_alarm_.cancel();
    if (agent_) {
      agent_->run_no_longer_than(Clock::now());
      agent_->release_output();
    }
    if (record_) record_->write_summary(verdict);
    frontend_.end(verdict, record_ ? &*record_ : nullptr);
  }

  const KeeperProcess& keeper_;
  Job job_;
  bool came_through_ssh_;
  DialOptions dial_;
  Frontend frontend_;
  Dialer dialer_;
  Alarm ping_alarm_;
  Alarm lease_alarm_;
  Time asked_at_;
  std::optional<Lease> lease_;
  std::optional<RunRecord> record_;
  std::optional<MemoryFile> config_;
  std::optional<Agent> agent_;
  std::optional<Time> interrupted_at_;
  bool has_ended_ = false;
};

}  // namespace

Verdict run_member(const KeeperProcess& keeper, Job job, const AgentSpec* spec) {
  return Member(keeper, std::move(job), spec).run();
}

}  // namespace dtrain::launch
