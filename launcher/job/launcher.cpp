#include "launcher/job/launcher.h"

#include <algorithm>

#include "dtrain/error.h"
#include "dtrain/overloaded.h"
#include "dtrain/signals.h"
#include "dtrain/text.h"
#include "launcher/etcd/election_thread.h"
#include "launcher/job/coordinator.h"
#include "launcher/job/health_check.h"
#include "launcher/job/member.h"
#include "launcher/role/role.h"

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

/// Connects role::Core to the node's member, coordinator and election.
class Launcher {
 public:
  Launcher(const KeeperProcess* keeper, Job job)
      : node_(
            keeper, std::move(job),
            {.on_interrupt = [this](int signal) { on_interrupt(signal); },
             .on_signal_for_ranks = [this](int signal) { pass_on(signal); },
             .on_resize = [this] { node_.agent ? node_.agent->follow_terminal_size() : void(); }}),
        health_(node_),
        core_({node_.job.machine.host, from_seconds(rendezvous().join_timeout),
               rendezvous().role == Rendezvous::Role::kElected}),
        alarm_(node_.frontend.io()) {}

  Verdict run(const AgentSpec* spec) {
    spec != nullptr
        ? begin_as_member(spec)
        : await_name(Clock::now() + from_seconds(rendezvous().join_timeout), /*is_first=*/true);
    return node_.frontend.run();
  }

 private:
  // Kubernetes gives a pod its name some time after starting it. A launcher that is to listen on
  // that name, or to tell from it whether it is the coordinator, cannot do without it.
  void await_name(Time deadline, bool is_first) {
    const std::string& name = rendezvous().host;
    const bool is_open = rendezvous().role == Rendezvous::Role::kEither;
    const bool is_alone = !is_open && rendezvous().nodes.max == 1 && rendezvous().hosts.empty();
    if (!is_open && !is_alone) return take_first_role(/*has_the_name=*/false);
    // A name server may be slow, and is not needed for this machine's own name.
    if (is_open && is_own_name(name)) return take_first_role(/*has_the_name=*/true);
    if (const auto addresses = resolve_host(name); !addresses.empty())
      return take_first_role(is_open && std::ranges::any_of(addresses, [](const std::string& one) {
                               return !interface_of(one).empty();
                             }));
    const std::string patience = format_seconds(rendezvous().join_timeout);
    if (Clock::now() >= deadline) {
      throw InputError(
          strf("the coordinator's name {} did not resolve within {}: no such host; check "
               "--master-addr or --rdzv-endpoint",
               in_quotes(name), patience));
    }
    if (is_first)
      say(strf("waiting up to {} for the coordinator's name {} to resolve", patience,
               in_quotes(name)));
    alarm_.set_in(250ms, [this, deadline] { await_name(deadline, /*is_first=*/false); });
  }

  void take_first_role(bool has_the_name) {
    const Rendezvous::Role role = rendezvous().role;
    try {
      if (role == Rendezvous::Role::kCoordinator || has_the_name) coordinate(std::nullopt);
    } catch (const store::AddressInUse&) {
      if (role == Rendezvous::Role::kCoordinator) throw;  // or else another launcher here was first
    }
    coordinator_ ? core_.begin_to_lead() : begin_as_member(nullptr);
  }

  const Rendezvous& rendezvous() const { return node_.job.rendezvous(); }
  void say(const std::string& message) { node_.frontend.console().say(message); }

  void begin_as_member(const AgentSpec* spec) {
    if (spec != nullptr) node_.frontend.console().stand_in_for(spec->terminals);
    if (spec == nullptr) own_address_ = chosen_address(node_.job.options());
    if (rendezvous().role == Rendezvous::Role::kElected) {
      election_.emplace(rendezvous(), relay_to(node_.frontend.io(), lifetime_,
                                               std::bind_front(&Launcher::on_election, this)));
    }
    node_.say_notes();
    node_.job.on_under_way();
    is_under_ssh_ = spec != nullptr;
    role::Dial dial{.patience = from_seconds(rendezvous().join_timeout)};
    if (is_under_ssh_) dial = {spec->coordinator_addresses, rendezvous().port};
    tell(&role::Core::begin_to_follow, dial, Clock::now());
  }

  // An action can cause an event at once, whose own actions must wait their turn.
  template <class Event, class... Arguments>
  void tell(Event event, const Arguments&... arguments) {
    std::invoke(event, core_, arguments...);
    if (std::exchange(is_acting_, true)) return;
    for (std::vector<role::Action> actions; !(actions = core_.take_actions()).empty();) {
      for (const role::Action& action : actions) perform(action);
    }
    is_acting_ = false;
    alarm_.set(core_.deadline(), [this] { tell(&role::Core::on_tick, Clock::now()); });
  }

  void perform(const role::Action& action) {
    std::visit(
        Overloaded{[this](const role::Dial& dial) { join(dial); },
                   [this](const role::Clear&) { clear(); },
                   [this](const role::Lead& lead) { take_office(lead.handover); },
                   [this](const role::Seek& seek) {
                     election_.value().post([seek](role::Election& it) { it.seek(seek.instance); });
                   },
                   [this](const role::Settle&) { election_.value().post(&role::Election::settle); },
                   [this](const member::Say& line) { say(line.text); },
                   [this](const member::End& ended) { end(ended.verdict); }},
        action);
  }

  void join(const role::Dial& dial) {
    DialOptions options{
        {rendezvous().host}, rendezvous().port, rendezvous().secret, own_address_, dial.patience};
    if (!dial.hosts.empty()) {
      options.hosts = order_candidates(
          dial.hosts, is_under_ssh_ ? node_.job.machine.environment : Environment());
      options.port = dial.port;
    }
    member_.emplace(
        node_, Member::Options{options, is_under_ssh_, dial.handover},
        Member::Callbacks{
            .on_joined = [this] { tell(&role::Core::on_joined); },
            .on_orphaned =
                [this](const member::Orphaned& orphaned) {
                  member_.reset();
                  tell(&role::Core::on_orphaned, orphaned, Clock::now());
                },
            .on_end = [this](const Verdict& verdict) { tell(&role::Core::end, verdict); }});
  }

  void clear() {
    member_.reset();
    const auto on_cleared = [this] { tell(&role::Core::on_cleared, Clock::now()); };
    if (!node_.agent) return on_cleared();
    node_.agent->detach(on_cleared, [this](const std::string& reason) {
      tell(&role::Core::fail, "this node is lost: " + reason, 1);
    });
  }

  void on_election(const role::ElectionNews& news, const std::string& etcd_host) {
    etcd_host_ = etcd_host;
    const auto* const deposed = std::get_if<role::Deposed>(&news);
    if (deposed == nullptr || !coordinator_)
      return tell(&role::Core::on_election, news, Clock::now());
    if (coordinator_->has_verdict()) return;
    const auto handover = coordinator_->hand_over(deposed->reason);
    coordinator_.reset();
    if (!has_own_directory_ && !needs_temporary_folder(node_.job)) node_.record.reset();
    tell(&role::Core::on_deposed, deposed->reason, handover, node_.agent.has_value(), Clock::now());
  }

  void take_office(const std::optional<protocol::Handover>& handover) {
    // A machine's own name often means loopback there, which is of no use to the others.
    std::string address = own_address_.empty() ? own_address_towards(etcd_host_) : own_address_;
    if (own_address_.empty() && is_loopback(address) && !is_loopback(etcd_host_) &&
        etcd_host_ != "localhost")
      address.clear();
    node_.job.request.rendezvous.host = address;
    notice_ = {.addresses = address.empty() ? own_addresses() : std::vector{address}};
    coordinate(handover);
  }

  void coordinate(const std::optional<protocol::Handover>& handover) {
    has_own_directory_ = node_.record.has_value();
    const auto announce = [this](const std::string& instance, std::optional<int> exit_code) {
      notice_ = {"", instance, notice_.addresses, coordinator_.value().port(), exit_code};
      if (election_)
        election_->post([notice = notice_](role::Election& it) { it.announce(notice); });
    };
    coordinator_
        .emplace(node_,
                 Coordinator::Options{handover, election_ ? &election_->elected_until() : nullptr,
                                      announce})
        .start();
  }

  void on_interrupt(int signal) {
    if (coordinator_) return coordinator_->on_interrupt(signal);
    if (member_ && core_.phase() == role::Core::Phase::kFollowing)
      return member_->on_interrupt(signal);
    tell(&role::Core::end, Verdict{.status = Verdict::Status::kStopped, .exit_code = 128 + signal});
  }

  void pass_on(int signal) {
    if (node_.agent) return node_.agent->execute(SignalRanks{.signal = signal});
    if (coordinator_) coordinator_->pass_to_hosts(signal);
  }

  /// For a node that is not the coordinator.
  void end(const Verdict& verdict) {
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
  role::Core core_;
  Alarm alarm_;
  std::string own_address_;
  std::string etcd_host_;
  role::Notice notice_;
  bool is_under_ssh_ = false;
  bool has_own_directory_ = false;  // as a member
  bool is_acting_ = false;
  Lifetime lifetime_;
  std::optional<etcd::ElectionThread> election_;
  std::optional<Coordinator> coordinator_;
  std::optional<Member> member_;
};

}  // namespace

Verdict take_part(const KeeperProcess* keeper, Job job, const AgentSpec* spec) {
  return Launcher(keeper, std::move(job)).run(spec);
}

}  // namespace dtrain::launch
