#include "launcher/job/launcher.h"

#include <algorithm>

#include "dtrain/error.h"
#include "dtrain/signals.h"
#include "dtrain/text.h"
#include "launcher/etcd/election.h"
#include "launcher/job/coordinator.h"
#include "launcher/job/health_check.h"
#include "launcher/job/member.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

/// Of the coordinator's addresses, the one that ssh came from is the likeliest to work.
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

/// Empty to let the route decide.
std::string chosen_address(const LaunchOptions& options) {
  if (options.local_addr.empty()) return "";
  const std::vector<std::string> addresses = resolve_host(options.local_addr);
  if (addresses.empty() || interface_of(addresses[0]).empty()) {
    throw InputError(strf("--local-addr is {}, which is not an address of this machine",
                          in_quotes(options.local_addr)));
  }
  return addresses[0];
}

/// Gives the node its role, and the next one when its coordinator is lost.
class Launcher {
 public:
  Launcher(const KeeperProcess* keeper, Job job)
      : node_(
            keeper, std::move(job),
            {.on_interrupt = [this](int signal) { on_interrupt(signal); },
             .on_signal_for_ranks = [this](int signal) { pass_on(signal); },
             .on_resize = [this] { node_.agent ? node_.agent->follow_terminal_size() : void(); }}),
        health_(node_),
        retry_(node_.frontend.io()),
        patience_(node_.frontend.io()) {}

  Verdict run(const AgentSpec* spec) {
    spec != nullptr ? begin_as_member(spec)
                    : await_name(Clock::now() + from_seconds(rendezvous().join_timeout));
    return node_.frontend.run();
  }

 private:
  // Kubernetes gives a pod its name some time after starting it. A launcher that is to listen on
  // that name, or to tell from it whether it is the coordinator, cannot do without it.
  void await_name(Time deadline) {
    const std::string& name = rendezvous().host;
    const bool needs_name = rendezvous().role == Rendezvous::Role::kEither
                                ? !is_this_machine(name, node_.job.machine.host)
                                : rendezvous().nodes.max == 1 && rendezvous().hosts.empty();
    if (!needs_name || !resolve_host(name).empty()) return take_first_role();
    const std::string patience = format_seconds(rendezvous().join_timeout);
    if (Clock::now() >= deadline) {
      throw InputError(
          strf("the coordinator's name {} did not resolve within {}: no such host; check "
               "--master-addr or --rdzv-endpoint",
               in_quotes(name), patience));
    }
    if (std::exchange(problem_, "no such host").empty())
      say(strf("waiting up to {} for the coordinator's name {} to resolve", patience,
               in_quotes(name)));
    retry_.set_in(250ms, [this, deadline] { await_name(deadline); });
  }

  void take_first_role() {
    const Rendezvous::Role role = rendezvous().role;
    const bool may_coordinate = role == Rendezvous::Role::kCoordinator ||
                                (role == Rendezvous::Role::kEither &&
                                 is_this_machine(rendezvous().host, node_.job.machine.host));
    try {
      if (may_coordinate) coordinate();
    } catch (const store::AddressInUse&) {
      if (role == Rendezvous::Role::kCoordinator) throw;  // or else another launcher here was first
    }
    if (!coordinator_) begin_as_member(nullptr);
  }

  const Rendezvous& rendezvous() const { return node_.job.rendezvous(); }
  void say(const std::string& message) { node_.frontend.console().say(message); }

  void begin_as_member(const AgentSpec* spec) {
    if (spec != nullptr) node_.frontend.console().stand_in_for(spec->terminals);
    if (spec == nullptr) own_address_ = chosen_address(node_.job.options());
    if (rendezvous().role == Rendezvous::Role::kElected)
      election_.emplace(rendezvous(), election_callbacks());
    node_.say_notes();
    node_.job.on_under_way();
    if (election_) return begin_to_wait();
    if (spec == nullptr)
      return join({rendezvous().host}, rendezvous().port, from_seconds(rendezvous().join_timeout));
    is_under_ssh_ = true;
    join(order_candidates(spec->coordinator_addresses, node_.job.machine.environment),
         rendezvous().port, 0s);
  }

  void coordinate() {
    has_own_directory_ = node_.record.has_value();
    coordinator_
        .emplace(node_,
                 Coordinator::Options{current_handover(),
                                      election_ ? &election_->elected_until() : nullptr},
                 Coordinator::Callbacks{.on_instance =
                                            [this](const std::string& instance) {
                                              notice_.instance = instance;
                                              announce();
                                            },
                                        .on_verdict =
                                            [this](const Verdict& verdict) {
                                              notice_.exit_code = verdict.exit_code;
                                              announce();
                                            }})
        .start();
  }

  void announce() {
    notice_.port = coordinator_.value().port();
    if (election_) election_->announce(notice_);
  }

  void join(std::vector<std::string> hosts, std::uint16_t port, Duration patience) {
    member_.emplace(
        node_,
        Member::Options{{std::move(hosts), port, rendezvous().secret, own_address_, patience},
                        is_under_ssh_,
                        current_handover()},
        Member::Callbacks{.on_joined = [this] { stop_waiting(); },
                          .on_orphaned = std::bind_front(&Launcher::on_orphaned, this),
                          .on_end = std::bind_front(&Launcher::end, this)});
  }

  /// With its times brought up to now.
  std::optional<protocol::Handover> current_handover() const {
    std::optional<protocol::Handover> handover = handover_;
    if (handover) handover->succession.seconds_since_heard += to_seconds(Clock::now() - lost_at_);
    return handover;
  }

  void on_orphaned(const member::Orphaned& orphaned) {
    member_.reset();
    if (orphaned.handover) return lose_coordinator(orphaned.why, orphaned.handover);
    if (std::exchange(problem_, orphaned.why) != orphaned.why && orphaned.was_refused)
      say(orphaned.why);
    retry_.set_in(orphaned.was_refused ? 2s : 100ms, [this] { seek(); });
  }

  // The next coordinator may start an attempt at once, so it is sought only when no rank is left.
  void lose_coordinator(const std::string& why, std::optional<protocol::Handover> handover) {
    say(strf("{}; waiting up to {} for {}", why, format_seconds(rendezvous().join_timeout),
             election_ ? "the next to be elected" : "a coordinator at that address"));
    handover_ = std::move(handover);
    lost_at_ = Clock::now();
    if (!node_.agent) return begin_to_wait();
    node_.agent->detach(
        [this] { begin_to_wait(); },
        [this](const std::string& reason) { fail("this node is lost: " + reason, 1); });
  }

  void begin_to_wait() {
    problem_ = "none has come";
    is_waiting_ = true;
    patience_.set_in(from_seconds(rendezvous().join_timeout), [this] {
      fail(strf("found no coordinator within {}: {}", format_seconds(rendezvous().join_timeout),
                problem_),
           1);
    });
    seek();
  }

  void seek() {
    if (election_) return election_->seek(handover_ ? handover_->instance : "");
    join({rendezvous().host}, rendezvous().port, from_seconds(rendezvous().join_timeout));
  }

  void stop_waiting() {
    is_waiting_ = false;
    patience_.cancel();
    retry_.cancel();
    if (election_) election_->settle();
  }

  etcd::Election::Callbacks election_callbacks() {
    const auto relayed = [this](auto method) {
      return relay_to(node_.frontend.io(), lifetime_, std::bind_front(method, this));
    };
    return {relayed(&Launcher::on_leader), relayed(&Launcher::on_elected),
            relayed(&Launcher::on_deposed), relayed(&Launcher::on_job_ended),
            relayed(&Launcher::on_etcd_problem)};
  }

  // Dialling a leader that is gone can take seconds, so word of the next one cuts that short.
  void on_leader(const etcd::Notice& notice) {
    if (!is_waiting_ ||
        (std::exchange(dialled_, notice.leader) == notice.leader && (member_ || retry_.is_set())))
      return;
    join(order_candidates(notice.addresses, {}), notice.port, 0s);
  }

  void on_elected(const std::string& etcd_host) {
    if (has_ended_) return;
    // A coordinator that took this node in a moment ago has lost its lease since.
    if (!is_waiting_ && node_.agent) {
      member_.reset();
      return node_.agent->detach(
          [this, etcd_host] {
            is_waiting_ = true;
            on_elected(etcd_host);
          },
          [this](const std::string& reason) { fail("this node is lost: " + reason, 1); });
    }
    member_.reset();
    stop_waiting();
    // A machine's own name often means loopback there, which is of no use to the others.
    std::string address =
        own_address_.empty() ? runtime::own_address_towards(etcd_host) : own_address_;
    if (own_address_.empty() && is_loopback(address) && !is_loopback(etcd_host) &&
        etcd_host != "localhost")
      address.clear();
    node_.job.request.rendezvous.host = address;
    notice_ = {.addresses = address.empty() ? own_addresses() : std::vector{address}};
    coordinate();
  }

  void on_deposed(const std::string& reason) {
    if (!coordinator_ || coordinator_->has_verdict()) return;
    const std::string why =
        strf("this node is the coordinator no longer ({}); its ranks are killed", reason);
    std::optional<protocol::Handover> handover = coordinator_->hand_over(reason);
    coordinator_.reset();
    if (!has_own_directory_ && !needs_temporary_folder(node_.job)) node_.record.reset();
    if (!handover && node_.agent) return fail(why, 1);
    lose_coordinator(why, std::move(handover));
  }

  void on_job_ended(int exit_code) {
    if (!is_waiting_) return;
    say("the job has ended without this node");
    end({.status = exit_code == 0 ? Verdict::Status::kSucceeded : Verdict::Status::kFailed,
         .exit_code = exit_code});
  }

  void on_etcd_problem(const std::string& problem, bool is_tls) {
    if (!is_waiting_) return;
    if (is_tls && !handover_)
      return fail(problem + "; check protocol, ca_cert, ssl_cert and ssl_cert_key in --rdzv-conf",
                  kExitBadInput);
    problem_ = problem;
    if (Clock::now() < tell_at_) return;
    tell_at_ = Clock::now() + 30s;
    say("waiting for " + problem);
  }

  void on_interrupt(int signal) {
    if (coordinator_) return coordinator_->on_interrupt(signal);
    if (member_ && !is_waiting_) return member_->on_interrupt(signal);
    end({.status = Verdict::Status::kStopped, .exit_code = 128 + signal});
  }

  void pass_on(int signal) {
    if (node_.agent) return node_.agent->execute(SignalRanks{.signal = signal});
    if (coordinator_) coordinator_->pass_to_hosts(signal);
  }

  void fail(const std::string& why, int exit_code) {
    if (has_ended_) return;
    say(why);
    const Failure failure{.kind = FailureKind::kRendezvous,
                          .rank = std::nullopt,
                          .host = node_.job.machine.host,
                          .how = why};
    end({.status = Verdict::Status::kFailed, .exit_code = exit_code, .failure = failure});
  }

  /// For a node that is not the coordinator.
  void end(const Verdict& verdict) {
    if (std::exchange(has_ended_, true)) return;
    stop_waiting();
    if (node_.agent) {
      node_.agent->detach([] {}, [](const std::string&) {});
      node_.agent->release_output();
    }
    std::optional<RunRecord>& record = node_.record;
    if (verdict.is_refused && record) record->withdraw();
    if (record) record->write_summary(verdict);
    node_.frontend.end(verdict, record ? &*record : nullptr);
  }

  LocalNode node_;
  HealthCheck health_;
  std::string own_address_;
  bool is_under_ssh_ = false;
  bool has_own_directory_ = false;  // as a member
  bool has_ended_ = false;

  // While it has no coordinator.
  bool is_waiting_ = false;
  std::optional<protocol::Handover> handover_;
  Time lost_at_;
  std::string problem_;
  std::string dialled_;
  Time tell_at_;
  Alarm retry_;
  Alarm patience_;

  Lifetime lifetime_;
  std::optional<etcd::Election> election_;
  etcd::Notice notice_;
  std::optional<Coordinator> coordinator_;
  std::optional<Member> member_;
};

}  // namespace

Verdict take_part(const KeeperProcess* keeper, Job job, const AgentSpec* spec) {
  return Launcher(keeper, std::move(job)).run(spec);
}

}  // namespace dtrain::launch
