#include "launcher/job/coordinator.h"

#include <algorithm>
#include <csignal>

#include <nlohmann/json.hpp>

#include "dtrain/heartbeat.h"
#include "dtrain/text.h"
#include "launcher/job/coordinator_options.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

constexpr NodeId kThisNode = 0;
constexpr Duration kLongestWaitForOrphans = 30s;

}  // namespace

Coordinator::Coordinator(LocalNode& node, Options options)
    : node_(node),
      job_(node.job),
      options_(std::move(options)),
      bound_(address_to_bind(job_.rendezvous())),
      store_(node.frontend.io(), store_options()),
      nodes_(node.frontend.io(), node.network, node_options(), node_callbacks()),
      alarm_(node.frontend.io()),
      heartbeat_(node.frontend.io()) {}

store::ServerOptions Coordinator::store_options() {
  return {.host = bound_,
          .port = job_.rendezvous().port,
          .log = node_.speaker(),
          .admits = [this](int socket) { return is_from_a_node(ends_of(socket)); },
          .agent_magic = protocol::kMagic,
          .on_agent = [this](UniqueFd socket) { nodes_.accept(std::move(socket)); },
          .on_abort =
              [this](int rank, std::int64_t code) {
                supervisor().on_mpi_abort(rank, code, Clock::now());
                // The next attempt would empty the store, which is in the middle of this request.
                if (!verdict_) alarm_.set(Time(), [this] { act(); });
              }};
}

bool Coordinator::is_from_a_node(const SocketEnds& ends) const {
  if (nodes_.has_member_at(ends.peer)) return true;
  const bool is_from_here = ends.peer == ends.local || ends.peer == "127.0.0.1";
  return is_from_here && (node_.agent || nodes_.has_member_on_loopback());
}

ControlServer::Callbacks Coordinator::control_callbacks() {
  return {.on_survey =
              [this](Depth depth) {
                const int nodes = supervisor().survey(depth);
                act();
                return nodes;
              },
          .on_profile =
              [this](const ProfileRequest& request) {
                const int ranks = supervisor().profile(request.steps, request.ranks);
                act();
                return ranks;
              },
          .complete =
              [this](Survey& survey) {
                survey.stall = supervisor().stall();
                survey.copy = supervisor().copy_status(Clock::now());
              },
          .on_stop = [this] { on_interrupt(SIGTERM); },
          .warn = node_.speaker()};
}

RemoteNodes::Options Coordinator::node_options() {
  const LeaseTerms terms{from_seconds(job_.rendezvous().heartbeat_timeout)};
  AgentLinks::Options links{job_.rendezvous().secret, terms, basis_of_authority(job_),
                            options_.elected_until};
  if (links.basis != Authority::Basis::kSoleCoordinator) {
    links.renew_own = [&lease = node_.lease, terms](Time until, int first_attempt) {
      lease.renew(until, first_attempt, terms);
    };
  }
  return {protocol::identity_of(job_.request), std::move(links)};
}

RemoteNodes::Callbacks Coordinator::node_callbacks() {
  return {.on_hello = std::bind_front(&Coordinator::on_hello, this),
          .on_report = std::bind_front(&Coordinator::on_report, this),
          .on_interrupted =
              [this](NodeId node, int signal) {
                supervisor().on_node_interrupted(node, signal, Clock::now());
                act();
              },
          .on_lost = std::bind_front(&Coordinator::on_lost, this),
          .say = node_.speaker()};
}

role::Office::Options Coordinator::office_options() const {
  // With rank 0 here, all of the run's record is on one node.
  const Node own{kThisNode, job_.machine.host, job_.ranks, job_.rendezvous().node_rank,
                 /*last_place=*/0};
  return {random_id(),
          random_id(),
          job_.run_id,
          job_.machine.host,
          protocol::identity_of(job_.request),
          may_be_taken_over(job_),
          node_.keeper != nullptr ? std::optional(own) : std::nullopt,
          options_.handover};
}

void Coordinator::start() {
  const auto orphaned =
      !options_.handover && may_be_taken_over(job_) ? find_orphaned_run(job_) : std::nullopt;
  if (orphaned) {
    const Duration patience =
        std::min(from_seconds(job_.rendezvous().join_timeout), kLongestWaitForOrphans);
    say(strf("{} holds a run that has not ended; waiting up to {} for its nodes, to take it over",
             in_quotes(shown_path(job_.options().run_dir)), format_seconds(to_seconds(patience))));
    job_.on_under_way();
    office_.await_orphans(*orphaned, Clock::now() + patience);
  } else {
    office_.open(Clock::now());
  }
  act();
}

SupervisorOptions Coordinator::open(const protocol::Handover* handover) {
  const bool was_member = node_.agent.has_value();
  if (!node_.record && (was_member || handover != nullptr)) {
    node_.record.emplace(
        job_, claim_to_take_over(was_member ? job_.paths.run_dir : job_.options().run_dir),
        node_.speaker());
  } else if (!node_.record) {
    node_.record.emplace(job_, node_.speaker());
  }
  job_.paths = record().paths();
  job_.run = record().reference();
  // The run directory keeps its earlier config until the ranks have found that this one fits.
  if (record().earlier().exist) node_.give_ranks_own_config();
  if (may_be_taken_over(job_)) record().begin_own_lines();
  admission_ = {record().earlier().exist, job_.request.target.empty()};
  control_.emplace(node_.frontend.io(), job_.paths.run_dir, control_callbacks());
  node_.say_notes();
  outlets_.start_mirror(handover != nullptr, mirror_callbacks());
  if (job_.paths.is_run) keep_beating();
  node_.keeper != nullptr ? start_own_agent() : start_hosts();
  if (job_.rendezvous().nodes.max > 1 && !hosts_) job_.on_under_way();
  return supervisor_options(job_, record().earlier());
}

// A resume on another machine tells from this whether the claim on the directory is a dead job's.
void Coordinator::keep_beating() {
  heartbeat_.set_in(kBetweenHeartbeats, [this] {
    beat(job_.paths.run_dir);
    keep_beating();
  });
}

void Coordinator::start_own_agent() {
  const Rendezvous& rendezvous = job_.rendezvous();
  // Ranks get the name that the user gave, unless that stands for more than one address.
  const std::string own = bound_ == store::kEveryAddress ? "127.0.0.1" : bound_;
  const std::string address = bound_ == store::kEveryAddress || rendezvous.nodes.max == 1
                                  ? "127.0.0.1"
                                  : resolve_host(own).at(0);
  node_.attach_agent({own, store_.port(), address},
                     {std::bind_front(&Coordinator::on_report, this, kThisNode),
                      [this](const std::string& reason) {
                        supervisor().on_node_broken(kThisNode, reason, Clock::now());
                        act();
                      }});
}

void Coordinator::start_hosts() {
  const std::string& given = bound_ == store::kEveryAddress ? job_.rendezvous().host : bound_;
  hosts_.emplace(node_.frontend.io(), node_.frontend.console(), job_,
                 given.empty() ? own_addresses() : std::vector{given}, store_.port(),
                 HostStarter::Callbacks{.on_unfit =
                                            [this](const std::string& problems) {
                                              supervisor().abandon(problems, Clock::now());
                                              act();
                                            },
                                        .on_disconnected =
                                            [this](NodeId node, const std::string& reason) {
                                              nodes_.drop(node, reason);
                                              if (verdict_) end_when_nodes_have();
                                            }});
}

MirrorProcess::Callbacks Coordinator::mirror_callbacks() {
  const auto on_ready = [this](const MirrorProcess::Steps& steps) {
    KnownCheckpoints fetched;
    for (const auto& [folder, step] : steps) fetched[folder] = {step, job_.machine.host};
    supervisor().on_mirror_ready(fetched, Clock::now());
    act();
  };
  const auto on_ended = [this](const std::string& problem) {
    is_mirror_unusable_ =
        !problem.empty() && !supervisor().has_started_an_attempt() && !office_.has_adopted();
    supervisor().on_mirror_ended(problem, Clock::now());
    act();
  };
  return {node_.speaker(), on_ready, on_ended,
          [this](NodeId node, const CarryFile& order) { nodes_.send(node, order); }};
}

void Coordinator::on_hello(NodeId id, const protocol::Hello& hello) {
  Node node{id, hello.host, hello.ranks, hello.node_rank};
  if (hosts_ && hello.came_through_ssh && !hosts_->is_expected(hello.node_rank.value_or(0)))
    node.node_rank.reset();
  office_.on_hello(node, hello, Clock::now());
  act();
}

void Coordinator::admit(NodeId node, const protocol::Hello& hello) {
  nodes_.admit(
      node, {office_.news(Clock::now()), office_.id(), job_.machine.host,
             job_.rendezvous().heartbeat_timeout, static_cast<int>(job_.options().max_restarts)});
  if (may_be_taken_over(job_)) heirs_.appoint(record());
  if (hosts_ && hello.came_through_ssh) hosts_->on_joined(hello.node_rank.value_or(0), node);
}

void Coordinator::adopt(const protocol::Handover& handover) {
  if (record().adopt(handover.run, handover.journal)) heirs_.dismiss_all();
  job_.run_id = handover.run_id;
  job_.run = record().reference();
  admission_ = {/*resumes=*/false, job_.request.target.empty()};
}

std::optional<protocol::Handover> Coordinator::hand_over(const std::string& reason) const {
  std::optional<protocol::Handover> handover = office_.hand_over(reason, Clock::now());
  if (handover) handover->journal = record().read_journal();
  return handover;
}

void Coordinator::on_report(NodeId node, NodeReport report) {
  // MPI does not notice that a rank has gone, so its peers would wait for ever.
  if (auto* const ended = std::get_if<RankEnded>(&report);
      ended != nullptr && ended->end.succeeded())
    ended->end.has_deserted_mpi = store_.has_deserted_mpi(ended->rank);
  if (const auto* const carried = std::get_if<FileCarried>(&report);
      carried != nullptr && outlets_.mirror() != nullptr)
    return outlets_.mirror()->on_carried(*carried);
  control_.value().on_report(node, report);
  if (const auto* const inspected = std::get_if<RanksInspected>(&report)) {
    if (const auto line = throughput_.on_report(*inspected)) heirs_.append(record().append(*line));
  }
  if (const auto* const prompt = std::get_if<NodePrompting>(&report); prompt != nullptr && hosts_)
    hosts_->on_prompting(node, prompt->is_prompting);
  if (!verdict_ && admission_.on_report(report)) {
    record().accept();
    outlets_.start_tracker();
  }
  supervisor().on_report(node, report, Clock::now());
  act();
  if (std::holds_alternative<RankStarted>(report)) job_.on_under_way();
}

void Coordinator::on_lost(NodeId node, const std::string& reason) {
  if (verdict_) return end_when_nodes_have();
  if (outlets_.mirror() != nullptr) outlets_.mirror()->on_node_lost(node);
  if (hosts_ && hosts_->hang_up(node))
    supervisor().abandon("a host was lost before the job began: " + reason, Clock::now());
  if (may_be_taken_over(job_) && office_.supervisor() != nullptr) heirs_.appoint(record());
  office_.on_lost(node, reason, Clock::now());
  act();
}

void Coordinator::on_interrupt(int signal) {
  if (has_ended_) return outlets_.give_up();
  if (verdict_) return end();
  if (office_.supervisor() == nullptr)
    return node_.frontend.end({.status = Verdict::Status::kStopped, .exit_code = 128 + signal},
                              nullptr);
  is_interrupted_ = true;
  supervisor().on_interrupt(signal, Clock::now());
  act();
}

void Coordinator::pass_to_hosts(int signal) {
  if (office_.supervisor() == nullptr) return;
  supervisor().forward(signal);
  act();
}

// An action can cause a report at once, whose own actions must wait their turn.
void Coordinator::act() {
  if (verdict_ || is_acting_) return;
  // One that may have been voted out, as after a freeze, must not write in its successor's record.
  if (options_.elected_until != nullptr && Clock::now() >= options_.elected_until->load() &&
      !is_interrupted_)
    return alarm_.set_in(20ms, [this] { act(); });
  is_acting_ = true;
  while (!verdict_ && office_.supervisor() != nullptr) {
    if (supervisor().take_state_change() && may_be_taken_over(job_))
      nodes_.send_to_all(office_.news(Clock::now()));
    nodes_.allow_from(supervisor().first_live_attempt());
    const Actions actions = supervisor().take_actions();
    if (actions.empty() && !office_.advance(Clock::now())) break;
    for (const Action& action : actions)
      std::visit([this](const auto& one) { perform(one); }, action);
  }
  is_acting_ = false;
  if (verdict_) return;
  alarm_.set(office_.deadline(), [this] {
    office_.on_tick(Clock::now());
    act();
  });
}

void Coordinator::perform(Command order) {
  const std::string outside = nodes_.outside_address();
  if (std::exchange(outside_addresses_[order.node], outside) != outside)
    perform(Command{order.node, OutsideAddress{outside}});
  if (auto* const start = std::get_if<StartRanks>(&order.command)) {
    if (start->placement.node_rank == 0) place_rank_zero(order.node);
    start->rank_zero = rank_zero_;
    if (outlets_.mirror() != nullptr)
      outlets_.mirror()->place(start->placement.first_rank,
                               order.node == kThisNode ? std::nullopt : std::optional(order.node));
  }
  if (order.node == kThisNode) return node_.agent.value().execute(order.command);
  nodes_.send(order.node, std::move(order.command));
}

// A port that is free here is most likely free on that node too. The store's stays, as a standby
// knows it.
void Coordinator::place_rank_zero(NodeId node) {
  const std::string address = node == kThisNode ? "" : nodes_.address_of(node);
  rank_zero_.address = is_loopback(address) ? "" : address;
  if (job_.request.target.empty()) return;  // the built-in worker needs neither port
  try {
    const UniqueFd free = listen_on("");
    rank_zero_.free_port = port_of(free);
    if (rank_zero_.store_port == 0 && wants_store_in_rank_zero(job_))
      rank_zero_.store_port = port_of(listen_on(""));
  } catch (const std::system_error&) {
    rank_zero_.free_port = 0;  // few jobs need one
  }
}

// Where no probe sees the ranks' world, the store still knows whether they came.
Verdict Coordinator::with_world_checked(Verdict verdict) const {
  const bool needs_us = job_.framework == Framework::kMpi || job_.framework == Framework::kHorovod;
  if (needs_us && verdict.status == Verdict::Status::kSucceeded && verdict.world_size > 1 &&
      verdict.warning.empty() && !store_.has_served_mpi_or_horovod()) {
    verdict.status = Verdict::Status::kFailed;
    verdict.exit_code = 1;
    verdict.failure = {.kind = FailureKind::kRendezvous, .rank = std::nullopt};
    verdict.failure->how = strf(
        "none of the {} ranks asked for its peers, so each worked alone. Builds for Open "
        "MPI are not served; use one for MPICH, or Horovod's Gloo controller",
        verdict.world_size);
  }
  return verdict;
}

void Coordinator::perform(const Say& line) {
  say(line.text);
  if (line.to_all_nodes) nodes_.send_to_all(protocol::Notice{line.text});
}

void Coordinator::perform(const Record& line) {
  heirs_.append(record().append(line));
  // The ending is passed on with its verdict.
  if (line.event != "job_finished") outlets_.on_event(line);
}

void Coordinator::perform(const FinishMirror& finish) {
  MirrorProcess::Steps saved;
  for (const auto& [folder, checkpoint] : finish.saved) saved[folder] = checkpoint.step;
  outlets_.mirror()->finish(saved);
}

void Coordinator::perform(const Dismiss& dismiss) {
  nodes_.send(dismiss.node, protocol::Farewell{dismiss.verdict});
}

void Coordinator::perform(const Foretell& foretell) {
  const Verdict verdict = with_world_checked(admission_.judge(foretell.verdict));
  if (!verdict.is_refused) record().write_summary(verdict);
  tell(verdict);
}

void Coordinator::tell(const Verdict& verdict) {
  const std::string report = describe(verdict);
  if (std::exchange(told_, report) != report && !report.empty()) say(report);
}

void Coordinator::perform(const Finish& finish) {
  Verdict& verdict = verdict_.emplace(with_world_checked(admission_.judge(finish.verdict)));
  verdict.is_refused = verdict.is_refused || is_mirror_unusable_;
  if (node_.agent) node_.agent->release_output();
  if (verdict.is_refused) record().withdraw();
  record().write_summary(verdict);
  if (!verdict.is_refused) outlets_.start_tracker();
  outlets_.on_event({"job_finished",
                     std::max(supervisor().first_live_attempt() - 1, 0),
                     {{"status", name_of(verdict.status)},
                      {"exit_code", verdict.exit_code},
                      {"detail", describe(verdict)}}});
  nodes_.send_to_all(protocol::Farewell{verdict});
  options_.announce(office_.news(Clock::now()).instance, verdict.exit_code);
  if (hosts_) hosts_->stop_starting();
  wait_for_nodes();
  end_when_nodes_have();
}

// The verdict should come after the hosts' last lines, which a slow reader may be holding up.
void Coordinator::wait_for_nodes() {
  alarm_.set_in(5s, [this] {
    const bool is_held_up =
        hosts_ && hosts_->is_throttled() && verdict_->status == Verdict::Status::kSucceeded;
    return is_held_up ? wait_for_nodes() : end();
  });
}

void Coordinator::end_when_nodes_have() {
  if (!nodes_.has_members() && (!hosts_ || hosts_->is_done())) end();
}

void Coordinator::end() {
  if (std::exchange(has_ended_, true)) return;
  alarm_.cancel();
  heartbeat_.cancel();
  Console& console = node_.frontend.console();
  const Verdict& verdict = verdict_.value();
  if (hosts_ && hosts_->is_throttled())
    console.say("lost some of the hosts' output: nothing reads it");
  tell(verdict);
  if (const std::string hint = record().how_to_resume();
      !hint.empty() && verdict.status == Verdict::Status::kStopped)
    console.say(hint);
  outlets_.finish(verdict.status == Verdict::Status::kStopped,
                  [this, &verdict] { node_.frontend.end(verdict, &record()); });
}

}  // namespace dtrain::launch
