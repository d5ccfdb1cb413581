#include "launcher/job/coordinator.h"

#include <algorithm>
#include <csignal>

#include "launcher/agent/agent.h"
#include "launcher/job/control_server.h"
#include "launcher/job/frontend.h"
#include "launcher/network/remote_nodes.h"
#include "launcher/remote/host_starter.h"
#include "launcher/supervisor/admission.h"
#include "launcher/supervisor/supervisor.h"
#include "rendezvous/store_server.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

constexpr NodeId kThisNode = 0;
constexpr double kLeastLearnedTimeout = 60;

// A name may mean loopback here and something else to the other nodes, or not resolve here at all.
// Then only listening everywhere is sure to work; the store still admits only the job's nodes.
std::string address_to_bind(const Rendezvous& rendezvous) {
  const bool is_alone = rendezvous.nodes.max == 1 && rendezvous.hosts.empty();
  if (is_alone || rendezvous.host == "localhost") return rendezvous.host;
  if (is_numeric(rendezvous.host) && !interface_of(resolve_host(rendezvous.host)[0]).empty())
    return rendezvous.host;
  const auto is_here = [](const Host& host) { return host.name == "localhost"; };
  const bool all_are_here = std::ssize(rendezvous.hosts) == rendezvous.nodes.max &&
                            std::ranges::all_of(rendezvous.hosts, is_here);
  return all_are_here && rendezvous.host.empty() ? "127.0.0.1" : store::kEveryAddress;
}

SupervisorOptions supervisor_options(const Job& job, const EarlierJobs& earlier) {
  const LaunchOptions& options = job.options();
  const Rendezvous& rendezvous = job.rendezvous();
  MembershipOptions membership{
      .min_nodes = rendezvous.nodes.min,
      .max_nodes = rendezvous.nodes.max,
      .nodes_can_return = rendezvous.hosts.empty() && rendezvous.nodes.max > 1,
      .join_timeout = from_seconds(rendezvous.join_timeout),
      .last_call = from_seconds(rendezvous.last_call)};
  for (const Host& host : rendezvous.hosts) membership.expected.push_back(host.name);
  // Hosts have a time limit each, which gives the better explanation.
  if (!rendezvous.hosts.empty()) membership.join_timeout = 24h;
  return {.membership = membership,
          .max_restarts = static_cast<int>(options.max_restarts),
          .max_backoff = from_seconds(options.max_backoff),
          .timeouts = {.grace = from_seconds(options.shutdown_timeout),
                       .heartbeat = from_seconds(rendezvous.heartbeat_timeout)},
          .hangs = {.timeout = from_seconds(options.hang_timeout.value_or(kLeastLearnedTimeout)),
                    .learns = !options.has_fixed_hang_timeout(),
                    .ends_attempt = options.hang_timeout || options.learns_hang_timeout,
                    .interval = 1s},
          .first_attempt = earlier.next_attempt,
          .known_checkpoints = earlier.checkpoints};
}

/// Connects the supervisor to the world: the store, the agents, signals, time and the run
/// directory.
class Coordinator {
 public:
  Coordinator(const KeeperProcess* keeper, Job job)
      : job_(std::move(job)),
        frontend_(job_.options(),
                  {.on_interrupt = [this](int signal) { on_interrupt(signal); },
                   .on_signal_for_ranks = [this](int signal) { pass_on(signal); },
                   .on_resize = [this] { agent_ ? agent_->follow_terminal_size() : void(); }}),
        bound_(address_to_bind(job_.rendezvous())),
        store_(frontend_.io(), store_options()),
        record_(job_, say()),
        supervisor_(supervisor_options(job_, record_.earlier()), Clock::now()),
        control_(frontend_.io(), record_.paths().run_dir, control_callbacks()),
        nodes_(frontend_.io(), node_options(), node_callbacks()),
        alarm_(frontend_.io()) {
    job_.paths = record_.paths();
    job_.run = record_.reference();
    // The run directory keeps its earlier config until the ranks have found that this one fits.
    if (is_worker() && record_.earlier().exist)
      job_.paths.config = config_.emplace("dtrain-config", job_.request.config_yaml).path();
    for (const std::string& note : job_.notes) frontend_.console().say(note);
    if (keeper != nullptr) {
      start_own_agent(*keeper);
    } else {
      start_hosts();
    }
  }

  Verdict run() {
    if (job_.rendezvous().nodes.max > 1 && !hosts_) job_.on_under_way();
    act();
    return frontend_.run();
  }

 private:
  bool is_worker() const { return job_.request.target.empty(); }

  std::function<void(const std::string&)> say() {
    return [this](const std::string& message) { frontend_.console().say(message); };
  }

  store::ServerOptions store_options() {
    return {.host = bound_,
            .port = job_.rendezvous().port,
            .log = say(),
            .admits = [this](int socket) { return is_from_a_node(ends_of(socket)); },
            .agent_magic = protocol::kMagic,
            .on_agent = [this](UniqueFd socket) { nodes_.accept(std::move(socket)); }};
  }

  bool is_from_a_node(const SocketEnds& ends) const {
    if (nodes_.has_member_at(ends.peer)) return true;
    const bool is_from_here = ends.peer == ends.local || ends.peer == "127.0.0.1";
    return is_from_here && (agent_ || nodes_.has_member_on_loopback());
  }

  ControlServer::Callbacks control_callbacks() {
    return {.on_survey =
                [this](Depth depth) {
                  const int nodes = supervisor_.survey(depth);
                  act();
                  return nodes;
                },
            .on_profile =
                [this](const ProfileRequest& request) {
                  const int ranks = supervisor_.profile(request.steps, request.ranks);
                  act();
                  return ranks;
                },
            .stall = [this] { return supervisor_.stall(); },
            .on_stop = [this] { on_interrupt(SIGTERM); },
            .warn = say()};
  }

  RemoteNodes::Options node_options() const {
    return {protocol::identity_of(job_.request),
            job_.rendezvous().secret,
            {.run_id = job_.run_id,
             .run = record_.reference(),
             .heartbeat_timeout = job_.rendezvous().heartbeat_timeout,
             .max_restarts = static_cast<int>(job_.options().max_restarts)}};
  }

  RemoteNodes::Callbacks node_callbacks() {
    return {
        .may_join = [this](const Node& node) { return supervisor_.on_join(node, Clock::now()); },
        .on_joined =
            [this](NodeId node, const protocol::Hello& hello) {
              if (hosts_ && hello.came_through_ssh)
                hosts_->on_joined(hello.node_rank.value_or(0), node);
              act();
            },
        .on_report = [this](NodeId node, const NodeReport& report) { on_report(node, report); },
        .on_interrupted =
            [this](NodeId node, int signal) {
              supervisor_.on_node_interrupted(node, signal, Clock::now());
              act();
            },
        .on_lost = [this](NodeId node, const std::string& reason) { on_lost(node, reason); },
        .say = say()};
  }

  void start_own_agent(const KeeperProcess& keeper) {
    // Ranks get the name that the user gave, unless that stands for more than one address.
    const std::string own = bound_ == store::kEveryAddress ? "127.0.0.1" : bound_;
    const std::string address = bound_ == store::kEveryAddress || job_.rendezvous().nodes.max == 1
                                    ? "127.0.0.1"
                                    : resolve_host(own).at(0);
    agent_.emplace(
        frontend_.io(), keeper, frontend_.console(), job_, Reach{own, store_.port(), address},
        Agent::Callbacks{[this](const NodeReport& report) { on_report(kThisNode, report); },
                         [this](const std::string& reason) {
                           supervisor_.on_node_broken(kThisNode, reason, Clock::now());
                           act();
                         }});
    supervisor_.on_join({kThisNode, job_.machine.host, job_.ranks, job_.rendezvous().node_rank},
                        Clock::now());
  }

  void start_hosts() {
    const std::string& given = bound_ == store::kEveryAddress ? job_.rendezvous().host : bound_;
    hosts_.emplace(frontend_.io(), frontend_.console(), job_,
                   given.empty() ? own_addresses() : std::vector{given}, store_.port(),
                   HostStarter::Callbacks{.on_unfit =
                                              [this](const std::string& problems) {
                                                supervisor_.abandon(problems, Clock::now());
                                                act();
                                              },
                                          .on_disconnected =
                                              [this](NodeId node, const std::string& reason) {
                                                nodes_.drop(node, reason);
                                                if (verdict_) end_when_nodes_have();
                                              }});
  }

  void on_report(NodeId node, const NodeReport& report) {
    control_.on_report(node, report);
    if (const auto* const inspected = std::get_if<RanksInspected>(&report)) {
      if (const auto line = throughput_.on_report(*inspected)) record_.append(*line);
    }
    if (const auto* const prompt = std::get_if<NodePrompting>(&report); prompt != nullptr && hosts_)
      hosts_->on_prompting(node, prompt->is_prompting);
    if (!verdict_ && admission_.on_report(report)) record_.accept();
    supervisor_.on_report(node, report, Clock::now());
    act();
    if (std::holds_alternative<RankStarted>(report)) job_.on_under_way();
  }

  void on_lost(NodeId node, const std::string& reason) {
    if (verdict_) return end_when_nodes_have();
    if (hosts_) hosts_->hang_up(node);
    if (hosts_ && !has_begun_)
      supervisor_.abandon("a host was lost before the job began: " + reason, Clock::now());
    supervisor_.on_node_lost(node, reason, Clock::now());
    act();
  }

  void on_interrupt(int signal) {
    if (verdict_) return end();
    supervisor_.on_interrupt(signal, Clock::now());
    act();
  }

  // Where each node has its own launcher, a scheduler signals them all.
  void pass_on(int signal) {
    if (agent_) return agent_->execute(SignalRanks{.signal = signal});
    supervisor_.forward(signal);
    act();
  }

  // An action can cause a report at once, whose own actions must wait their turn.
  void act() {
    if (verdict_ || std::exchange(acting_, true)) return;
    for (Actions actions; !(actions = supervisor_.take_actions()).empty();) {
      for (const Action& action : actions)
        std::visit([this](const auto& one) { perform(one); }, action);
    }
    acting_ = false;
    if (verdict_) return;
    alarm_.set(supervisor_.deadline(), [this] {
      supervisor_.on_tick(Clock::now());
      act();
    });
  }

  void perform(Command order) {
    if (auto* const start = std::get_if<StartRanks>(&order.command)) {
      start->outside_address = nodes_.outside_address();
      if (start->placement.node_rank == 0 && wants_store_in_rank_zero(job_))
        place_ranks_own_store(order.node);
      start->ranks_own_store = ranks_own_store_;
    }
    if (order.node == kThisNode) return agent_->execute(order.command);
    nodes_.send(order.node, order.command);
  }

  // The port is free here, and so most likely on that node too. It stays, as a standby knows it.
  void place_ranks_own_store(NodeId node) {
    const std::string address = node == kThisNode ? "" : nodes_.address_of(node);
    ranks_own_store_ = {.address = is_loopback(address) ? "" : address,
                        .port = ranks_own_store_ ? ranks_own_store_->port : find_free_port(),
                        .is_rank_zeros = true};
  }

  void perform(const ResetStore& /*reset*/) {
    has_begun_ = true;
    store_.reset();
  }

  void perform(const Say& say) {
    frontend_.console().say(say.text);
    if (say.to_all_nodes) nodes_.send_to_all(protocol::Notice{say.text});
  }

  void perform(const Record& record) { record_.append(record); }
  void perform(const Dismiss& dismiss) {
    nodes_.send(dismiss.node, protocol::Farewell{dismiss.verdict});
  }

  void perform(const Finish& finish) {
    verdict_ = admission_.judge(finish.verdict);
    if (agent_) agent_->release_output();
    if (verdict_->is_refused) record_.withdraw();
    record_.write_summary(*verdict_);
    nodes_.send_to_all(protocol::Farewell{*verdict_});
    if (hosts_) hosts_->stop_starting();
    wait_for_nodes();
    end_when_nodes_have();
  }

  // The verdict should come after the hosts' last lines, which a slow reader may be holding up.
  void wait_for_nodes() {
    alarm_.set_in(5s, [this] {
      const bool is_held_up =
          hosts_ && hosts_->is_throttled() && verdict_->status == Verdict::Status::kSucceeded;
      return is_held_up ? wait_for_nodes() : end();
    });
  }

  void end_when_nodes_have() {
    if (!nodes_.has_members() && (!hosts_ || hosts_->is_done())) end();
  }

  void end() {
    if (std::exchange(has_ended_, true)) return;
    alarm_.cancel();
    if (hosts_ && hosts_->is_throttled())
      frontend_.console().say("lost some of the hosts' output: nothing reads it");
    if (verdict_->failure)
      frontend_.console().say(describe(*verdict_->failure, verdict_->restarts));
    if (const std::string hint = record_.how_to_resume();
        !hint.empty() && verdict_->status == Verdict::Status::kStopped) {
      frontend_.console().say(hint);
    }
    frontend_.end(*verdict_, &record_);
  }

  Job job_;
  Frontend frontend_;
  std::string bound_;
  store::Server store_;
  RunRecord record_;
  Supervisor supervisor_;
  Admission admission_{record_.earlier().exist, is_worker()};
  ControlServer control_;
  RemoteNodes nodes_;
  ThroughputMeter throughput_;
  std::optional<StoreRoute> ranks_own_store_;
  std::optional<MemoryFile> config_;
  std::optional<Agent> agent_;
  std::optional<HostStarter> hosts_;
  Alarm alarm_;
  std::optional<Verdict> verdict_;
  bool acting_ = false;
  bool has_begun_ = false;
  bool has_ended_ = false;
};

}  // namespace

Verdict run_coordinator(const KeeperProcess* keeper, Job job) {
  return Coordinator(keeper, std::move(job)).run();
}

}  // namespace dtrain::launch
