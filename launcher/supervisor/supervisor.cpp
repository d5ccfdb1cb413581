#include "launcher/supervisor/supervisor.h"

#include <algorithm>
#include <csignal>

#include "dtrain/error.h"
#include "dtrain/signals.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

constexpr Duration kYoung = 1s;
constexpr int kImmediateRestarts = 5;
constexpr Duration kFirstBackoff = 50ms;

// While nodes are missing, say so soon after a change, and now and then.
constexpr Duration kTellAfterChange = 1s;
constexpr Duration kTellAgain = 30s;
// The nodes of a job that has lost its coordinator call its address more often than this.
constexpr Duration kTimeToReturn = 1s;

Failure gathering_failure(std::string how, int exit_code) {
  return {.kind = FailureKind::kRendezvous,
          .rank = std::nullopt,
          .how = std::move(how),
          .exit_code = exit_code};
}

}  // namespace

Supervisor::Supervisor(SupervisorOptions options, Time now)
    : options_(std::move(options)),
      roster_(options_.membership.min_nodes, options_.membership.max_nodes,
              options_.membership.expected),
      watchdog_(options_.hangs),
      copies_(options_.keeps_copies, actions_),
      commits_(options_.known_checkpoints, copies_, actions_),
      ledger_(now),
      next_attempt_(options_.first_attempt),
      phase_began_(now),
      not_before_(now),
      tell_at_(now + kTellAfterChange),
      mirror_(options_.has_mirror ? Mirror::kStarting : Mirror::kOver) {}

std::optional<std::string> Supervisor::on_join(const Node& node, Time now,
                                               const Succession* succession) {
  if (is_ending_ || interrupt_) return "the job is ending";
  if (options_.membership.max_nodes == 1 && options_.membership.expected.empty() &&
      roster_.size() == 1)
    return "the job already has its 1 node";
  if (auto refusal = roster_.add(node)) return refusal;
  if (succession != nullptr) adopt(*succession, now);
  const MembershipOptions& membership = options_.membership;
  if (membership.nodes_can_return || membership.max_nodes > 1)
    record("node_joined", {{"host", node.host}, {"ranks", node.ranks}});
  copies_.on_join(node, /*is_spare=*/attempt_.has_value());
  has_state_changed_ = has_state_changed_ || attempts_ > 0;
  last_join_ = now;
  tell_at_ = std::min(tell_at_, now + kTellAfterChange);
  if (attempt_ && std::ssize(roster_.line_up()) > attempt_->node_count()) {
    grow_at_ = std::min(grow_at_,
                        roster_.size() >= membership.max_nodes ? now : now + membership.last_call);
  } else if (attempt_) {
    actions_.emplace_back(Say{printable(node.host) + " has joined, and stands by as a spare"});
    for (const Node& running : std::exchange(may_restart_, true) ? std::vector<Node>() : line_up_)
      actions_.emplace_back(Command{running.id, StandBy{}});
    warm_spares();
  }
  advance(now);
  return std::nullopt;
}

void Supervisor::adopt(const Succession& succession, Time now) {
  const JobState& state = succession.state;
  // A node that comes late may still know of an attempt that the others never heard of.
  const int last_attempt = std::max(state.next_attempt - 1, 0);
  next_attempt_ = std::max(next_attempt_, state.next_attempt);
  has_state_changed_ = true;
  if (attempts_ > 0) return;
  const bool is_first = !adoption_;
  if (is_first) {
    adoption_.emplace(LeaseTerms{options_.timeouts.heartbeat},
                      options_.membership.authority == Authority::Basis::kElection);
  }
  if (!adoption_.value().on_return(succession, now)) return;
  const bool costs_restart = state.takeover == JobState::Takeover::kCostsRestart;
  restarts_ = state.restarts + (costs_restart ? 1 : 0);
  if (state.has_begun) options_.launch = state.launch;
  for (const std::string& name : state.left_out) roster_.leave_out(name);
  checks_.adopt(state.findings);
  copies_.adopt(next_attempt_);
  commits_.adopt(state.known_checkpoints, next_attempt_);
  ledger_.adopt(state.accounts, now - from_seconds(succession.seconds_since_heard),
                state.is_attempt_on
                    ? std::optional(Accounts::Loss{last_attempt, 0, FailureKind::kNodeLost})
                    : std::nullopt);
  if (!is_first || !state.has_begun) return;
  if (state.is_attempt_on) {
    record("attempt_failed", {{"rank", 0},
                              {"host", succession.coordinator},
                              {"kind", name_of(FailureKind::kNodeLost)},
                              {"detail", "was lost with the coordinator: " + succession.reason}});
  }
  record("coordinator_replaced", {{"host", succession.coordinator}, {"detail", succession.reason}});
  actions_.emplace_back(Say{
      strf("taking over the job from the coordinator on {}{}", printable(succession.coordinator),
           costs_restart ? strf("; restart {} of {}", restarts_, options_.max_restarts) : ""),
      /*to_all_nodes=*/true});
}

JobState Supervisor::state(Time now) const {
  using Takeover = JobState::Takeover;
  const MembershipOptions& membership = options_.membership;
  const bool has_begun = attempts_ > 0 || (adoption_ && adoption_->has_begun());
  const bool is_elected = membership.authority == Authority::Basis::kElection;
  const bool has_restart = restarts_ < options_.max_restarts;
  Takeover takeover = has_restart ? Takeover::kCostsRestart : Takeover::kNone;
  if (is_elected ? !has_begun || roster_.size() > membership.min_nodes : has_restart && !has_begun)
    takeover = Takeover::kFree;
  if (!options_.may_be_taken_over || is_ending_ || interrupt_) takeover = Takeover::kNone;
  return {takeover,         has_begun,          attempt_.has_value(),
          next_attempt_,    restarts_,          roster_.size(),
          commits_.known(), roster_.left_out(), ledger_.balance(now),
          options_.launch,  checks_.found()};
}

void Supervisor::on_report(NodeId node, const NodeReport& report, Time now) {
  const auto* const ended = std::get_if<RankEnded>(&report);
  if (attempt_ && ended != nullptr && ended->attempt == attempt_->number() && ended->rank == 0 &&
      ended->end.work) {
    ledger_.note_work(*ended->end.work, now);
  }
  if (const auto* const snapshot = std::get_if<SnapshotReport>(&report);
      snapshot != nullptr && !has_ended_) {
    commits_.on_report(node, *snapshot, now);
    const auto* const save = std::get_if<runtime::SaveEnded>(snapshot);
    has_state_changed_ = has_state_changed_ || (save != nullptr && save->is_home);
  }
  if (const auto* const copy = std::get_if<runtime::CopyReport>(&report);
      copy != nullptr && !has_ended_)
    copies_.on_report(node, *copy, now);
  if (!has_ended_) on_probes_report(report, now);
  if (attempt_) attempt_->on_report(node, report, now);
  on_spares_report(node, report);
  advance(now);
}

void Supervisor::on_mpi_abort(int rank, std::int64_t code, Time now) {
  if (!attempt_) return;
  attempt_->on_mpi_abort(rank, code, now);
  advance(now);
}

void Supervisor::on_probes_report(const NodeReport& report, Time now) {
  const auto is_current = [this](const auto* message) {
    return message != nullptr && attempt_ && message->attempt == attempt_->number();
  };
  if (const auto* const mismatch = std::get_if<WorldMismatch>(&report)) warn_of(*mismatch, now);
  if (const auto* const finding = std::get_if<RankFinding>(&report); is_current(finding))
    checks_.on_report(*finding, now);
  if (const auto* const prints = std::get_if<RankFingerprints>(&report); is_current(prints))
    checks_.on_report(*prints);
  const auto* const notice = std::get_if<RankNotice>(&report);
  if (notice == nullptr || !noticed_.insert(notice->subject).second) return;
  record("notice", {{"rank", notice->rank}, {"detail", notice->text}});
  actions_.emplace_back(Say{printable(notice->text)});
}

void Supervisor::tell_findings(Time due, Time now) {
  for (const CheckFinding& finding : checks_.take_due(due)) {
    has_state_changed_ = true;
    record("finding", {{"kind", finding.kind},
                       {"step", finding.step},
                       {"ranks", finding.ranks},
                       {"detail", finding.message}});
    actions_.emplace_back(Say{"found " + describe(finding), /*to_all_nodes=*/true});
    if (options_.fails_on_finding)
      condemn(FailureKind::kFinding, "--checks fail ends it for " + describe(finding), now);
  }
}

void Supervisor::condemn(FailureKind kind, std::string how, Time now) {
  if (condemned_ || !attempt_) return;
  condemned_ = {.kind = kind, .rank = std::nullopt, .how = std::move(how), .permanent = true};
  attempt_->stop(SIGTERM, now);
}

// Where the runtime could be served it is no failure, since some jobs do mean their ranks to work
// apart, as on the folds of a dataset.
void Supervisor::warn_of(const WorldMismatch& mismatch, Time now) {
  if (!warning_.empty()) return;
  const std::string text =
      strf("{} has a world of {} in rank {}, but the job has {}{}. {}", printable(mismatch.runtime),
           mismatch.size, mismatch.rank, count_of(world_size_, "rank"),
           mismatch.size == 1 ? ", so each works alone and nothing is summed" : "",
           printable(mismatch.remedy));
  if (mismatch.is_unserved) return condemn(FailureKind::kRendezvous, text, now);
  warning_ = "WARNING: " + text;
  record("world_mismatch", {{"rank", mismatch.rank},
                            {"runtime", mismatch.runtime},
                            {"size", mismatch.size},
                            {"world_size", world_size_},
                            {"detail", warning_}});
  actions_.emplace_back(Say{warning_, /*to_all_nodes=*/true});
}

void Supervisor::on_spares_report(NodeId node, const NodeReport& report) {
  if (!attempt_) return;
  if (const auto* const imports = std::get_if<RankImports>(&report)) {
    imports_ = *imports;
    warm_spares();
  }
  const auto* const ready = std::get_if<StandbyReady>(&report);
  if (ready == nullptr || attempt_->includes(node)) return;
  for (const Node& spare : roster_.all()) {
    if (spare.id == node)
      record("spare_ready",
             {{"host", spare.host}, {"pid", ready->pid}, {"memory_bytes", ready->memory_bytes}});
  }
}

void Supervisor::warm_spares() {
  const int nodes = static_cast<int>(line_up_.size());
  for (const Node& node : roster_.all()) {
    if (!attempt_ || attempt_->includes(node.id)) continue;
    const Placement last{
        next_attempt_, nodes - 1, nodes,          std::max(world_size_ - node.ranks, 0),
        world_size_,   {},        options_.launch};
    actions_.emplace_back(Command{node.id, StandBy{last, imports_}});
  }
}

void Supervisor::on_node_lost(NodeId node, const std::string& reason, Time now) {
  if (has_ended_) return;
  commits_.on_node_lost(node, now);
  copies_.on_node_lost(node);
  on_node_broken(node, reason, now);
}

void Supervisor::on_node_broken(NodeId node, const std::string& reason, Time now) {
  if (has_ended_) return;
  leavers_.erase(node);
  if (const auto lost = roster_.remove(node);
      lost && (options_.membership.max_nodes > 1 || options_.membership.nodes_can_return)) {
    has_state_changed_ = has_state_changed_ || attempts_ > 0;
    actions_.emplace_back(Say{strf("lost the node {}: {}", printable(lost->host), reason)});
    record("node_lost", {{"host", lost->host}, {"detail", reason}});
    tell_at_ = now + kTellAfterChange;
  }
  if (attempt_) attempt_->on_node_lost(node, reason, now);
  advance(now);
}

void Supervisor::on_node_interrupted(NodeId node, int signal, Time now) {
  if (is_ending_ || interrupt_) return;
  const bool is_needed = attempt_ && attempt_->includes(node);
  if (is_needed && roster_.size() <= options_.membership.min_nodes && !leavers_.contains(node))
    return on_interrupt(signal, now);
  const auto leaver = roster_.remove(node);
  if (!leaver) return;
  leavers_[node] = signal;
  has_state_changed_ = true;
  actions_.emplace_back(
      Say{strf("{} is leaving the job on {}", printable(leaver->host), signal_name(signal))});
  record("node_left", {{"host", leaver->host}});
  if (is_needed) attempt_->stop(SIGTERM, now);
  advance(now);
}

void Supervisor::on_interrupt(int signal, Time now) {
  if (has_ended_) return;
  if (interrupt_) {
    if (!interrupt_->is_escalated_by(signal, now)) return;
    if (attempt_) return attempt_->kill(now);
    commits_.give_up("it was interrupted", now);
    has_given_up_ = true;
    copies_.give_up();
    return advance(now);
  }
  interrupt_ = {signal, now};
  has_state_changed_ = true;
  record("interrupted", {{"signal", signal_name(signal)}});
  if (is_ending_) {
    actions_.emplace_back(Say{"the job ends once its checkpoint is saved (Ctrl-C gives that up)"});
    return;
  }
  if (!attempt_) {
    actions_.emplace_back(Say{"stopped by " + signal_name(signal)});
    finish(std::nullopt);
    return advance(now);
  }
  actions_.emplace_back(Say{strf("stopping on {}; the ranks have {} to end{}", signal_name(signal),
                                 format_seconds(to_seconds(options_.timeouts.grace)),
                                 signal == SIGINT ? " (Ctrl-C again kills them now)" : "")});
  attempt_->stop(signal, now);
}

void Supervisor::forward(int signal) {
  if (attempt_) attempt_->forward(signal);
}

int Supervisor::profile(std::int64_t steps, const std::vector<int>& ranks) {
  if (!attempt_) return 0;
  if (std::ranges::all_of(ranks, [this](int rank) { return rank < world_size_; }))
    attempt_->profile(steps, ranks);
  return world_size_;
}

void Supervisor::abandon(const std::string& problems, Time now) {
  if (is_ending_ || attempts_ > 0) return;
  finish(gathering_failure(problems, kExitBadInput));
  advance(now);
}

void Supervisor::on_mirror_ready(const KnownCheckpoints& fetched, Time now) {
  if (mirror_ != Mirror::kStarting) return;
  mirror_ = Mirror::kRunning;
  phase_began_ = now;
  commits_.adopt(fetched, next_attempt_);
  advance(now);
}

void Supervisor::on_mirror_ended(const std::string& problem, Time now) {
  const Mirror was = std::exchange(mirror_, Mirror::kOver);
  if (was == Mirror::kStarting) return abandon("cannot use " + problem, now);
  if (was == Mirror::kOver || problem.empty()) return advance(now);
  mirror_problem_ =
      (was == Mirror::kFinishing ? "the last checkpoint is not in " : "lost ") + problem;
  condemn(FailureKind::kCheckpointLost, mirror_problem_, now);
  if (!attempt_ && !is_ending_) finish(std::nullopt);
  advance(now);
}

/// Returns whether that is done.
bool Supervisor::finish_mirror(Time now) {
  if (mirror_ == Mirror::kRunning) {
    mirror_ = Mirror::kFinishing;
    mirror_due_at_ = now + options_.timeouts.save;
    actions_.emplace_back(FinishMirror{commits_.known()});
  }
  if (mirror_ != Mirror::kFinishing) return true;
  if (now < mirror_due_at_ && !has_given_up_) return false;
  mirror_problem_ = "the last checkpoint is not in the mirror: its upload was given up";
  return true;
}

void Supervisor::on_tick(Time now) {
  if (attempt_) attempt_->on_tick(now);
  advance(now);
}

Time Supervisor::deadline() const {
  if (has_ended_) return kNever;
  const Time copies = std::min(copies_.deadline(), commits_.deadline());
  if (attempt_) return std::min({attempt_->deadline(), grow_at_, copies, checks_.deadline()});
  if (saves_due_at_ != kNever || copies != kNever) return std::min(saves_due_at_, copies);
  if (mirror_ == Mirror::kStarting || mirror_ == Mirror::kFinishing) return mirror_due_at_;
  return has_enough_nodes() ? start_time() : std::min(tell_at_, gathering_ends_at());
}

void Supervisor::advance(Time now) {
  if (has_ended_) return;
  if (now >= saves_due_at_) {
    commits_.give_up("it took too long", now);
    copies_.give_up();
  }
  if (attempt_ && now >= grow_at_) {
    grow_at_ = kNever;
    // Once a rank has finished, the job is about to, and starting over would only lose its work.
    if (attempt_->is_in_full_swing() && std::ssize(roster_.line_up()) > attempt_->node_count()) {
      actions_.emplace_back(
          Say{strf("growing to {}", count_of(std::ssize(roster_.line_up()), "node"))});
      attempt_->stop(SIGTERM, now);
    }
  }
  if (attempt_) tell_findings(attempt_->is_over() ? kNever : now, now);
  if (attempt_ && attempt_->awaits_only_writers() && !condemned_) foretell(now);
  if (attempt_ && attempt_->is_over()) end_attempt(now);
  copies_.advance(now);
  if (!commits_.is_saving() && !copies_.is_writing()) saves_due_at_ = kNever;
  if (!is_ending_) dismiss_leavers(now);
  if (!attempt_ && !is_ending_ && mirror_ != Mirror::kStarting) gather(now);
  if (is_ending_ && secure_state(now) && finish_mirror(now)) conclude(now);
}

/// Returns whether that is done. Ranks that have succeeded have asked for all that they wanted.
bool Supervisor::save_snapshots(Time now) {
  commits_.save_all({.only_owed = succeeded_, .tries_again = is_ending_}, now);
  if (!commits_.is_saving()) return true;
  saves_due_at_ = std::min(saves_due_at_, now + options_.timeouts.save);
  return false;
}

/// Returns whether the newest state is on the disks of two nodes, as far as that can be done.
bool Supervisor::secure_state(Time now) {
  if (!save_snapshots(now)) return false;
  if (is_ending_ && !succeeded_ && copies_.is_recovering() && roster_.size() > 0) {
    if (!copies_.list_holdings(now, options_.timeouts.heartbeat)) return false;
    copies_.save_from_copies(roster_.line_up().at(0).id);
  }
  if (!copies_.is_writing()) return true;
  saves_due_at_ = std::min(saves_due_at_, now + options_.timeouts.save);
  return false;
}

void Supervisor::start_attempt(Time now) {
  const std::vector<Node> nodes = roster_.line_up();
  const bool keeps_snapshots = commits_.would_keep_snapshots(nodes);
  if (!leavers_.empty() || (!keeps_snapshots && !save_snapshots(now))) return;
  if ((!keeps_snapshots || copies_.is_recovering()) &&
      !copies_.list_holdings(now, options_.timeouts.heartbeat))
    return;
  const bool is_first_of_job = attempts_++ == 0 && !adoption_;
  const int number = next_attempt_++;
  phase_began_ = now;
  saves_due_at_ = kNever;
  has_state_changed_ = true;
  roster_.note_places(line_up_ = nodes);
  std::vector<int> ranks_by_node;
  std::ranges::transform(nodes, std::back_inserter(ranks_by_node), &Node::ranks);
  actions_.emplace_back(ResetStore{ranks_by_node});
  ledger_.begin_attempt(number, now);
  commits_.begin_attempt(number, nodes);
  StartRanks start{
      {.attempt = number, .launch = options_.launch}, keeps_snapshots, commits_.known()};
  if (std::ranges::min(ranks_by_node) != std::ranges::max(ranks_by_node))
    start.placement.uneven_ranks = std::move(ranks_by_node);
  start.placement.replay_until = recurrence_.begin_attempt();
  start.recoveries = copies_.begin_attempt(number, nodes, is_first_of_job);
  start.may_restart = may_restart_ =
      restarts_ < options_.max_restarts ||
      options_.membership.min_nodes < std::max(options_.membership.max_nodes, roster_.size());
  attempt_.emplace(std::move(start), nodes, options_.timeouts, watchdog_, actions_, now);
  world_size_ = attempt_->world_size();
  checks_.begin_attempt(world_size_);
  warm_spares();
}

int Supervisor::nodes_needed() const {
  const MembershipOptions& membership = options_.membership;
  return std::max(membership.min_nodes,
                  attempts_ == 0 ? static_cast<int>(membership.expected.size()) : 0);
}

bool Supervisor::has_enough_nodes() const {
  return roster_.size() >= nodes_needed() && (attempts_ > 0 || roster_.has_all_expected());
}

// Hosts that are being started have a time limit each, which gives the better explanation.
Time Supervisor::gathering_ends_at() const {
  const MembershipOptions& membership = options_.membership;
  return attempts_ == 0 && !membership.expected.empty() ? kNever
                                                        : phase_began_ + membership.join_timeout;
}

Time Supervisor::start_time() const {
  const MembershipOptions& membership = options_.membership;
  bool more_may_come = roster_.size() < membership.max_nodes && membership.expected.empty();
  Time earliest = not_before_;
  if (attempts_ == 0 && adoption_) {
    more_may_come = !adoption_->have_all_returned() || (more_may_come && !adoption_->has_begun());
    earliest = adoption_->safe_from();
  } else if (attempts_ == 0 && more_may_come && options_.may_be_taken_over) {
    earliest = phase_began_ + kTimeToReturn;
  }
  return more_may_come ? std::max(earliest, last_join_ + membership.last_call) : earliest;
}

void Supervisor::gather(Time now) {
  const MembershipOptions& membership = options_.membership;
  if (has_enough_nodes() && now >= start_time()) return start_attempt(now);
  copies_.stop_listing();
  if (has_enough_nodes()) return;
  if (attempts_ > 0 && !membership.nodes_can_return) {
    finish(gathering_failure("too few nodes are left: " + roster_.describe(nodes_needed()), 1));
  } else if (now >= gathering_ends_at()) {
    finish(gathering_failure(
        strf("after {}, only {}", format_seconds(to_seconds(membership.join_timeout)),
             roster_.describe(nodes_needed())),
        1));
  } else if (now >= tell_at_) {
    tell_at_ = now + kTellAgain;
    actions_.emplace_back(
        Say{"waiting: " + roster_.describe(nodes_needed()), /*to_all_nodes=*/true});
  }
}

void Supervisor::record_failure(const Failure& failure) {
  Record::Fields fields{
      {"host", failure.host}, {"kind", name_of(failure.kind)}, {"detail", failure.detail()}};
  if (failure.rank) fields.emplace(fields.begin(), "rank", *failure.rank);
  if (failure.step) fields.emplace_back("step", *failure.step);
  record("attempt_failed", std::move(fields));
}

bool Supervisor::is_final(const Failure& failure) const {
  return failure.permanent || restarts_ >= options_.max_restarts ||
         (!has_enough_nodes() && !options_.membership.nodes_can_return);
}

void Supervisor::foretell(Time now) {
  std::optional<Failure> failure = attempt_->failure();
  if (failure) failure = Recurrence(recurrence_).judge(*failure);
  // A success is not certain before its last checkpoint is on the disk.
  const bool is_success = attempt_->has_succeeded() && !commits_.is_saving() &&
                          !commits_.last_checkpoint_lost() && !options_.has_mirror;
  if (interrupt_ || (!failure && !is_success) ||
      std::exchange(foretold_attempt_, attempt_->number()) == attempt_->number())
    return;
  if (failure) record_failure(*failure);
  if (failure && (failure->kind == FailureKind::kNodeLost || !is_final(*failure))) {
    actions_.emplace_back(Say{strf("{} {}; the next attempt waits for what is being written",
                                   failure->subject(), failure->detail())});
    return;
  }
  Verdict result = judge(failure, is_success);
  result.accounts = Ledger(ledger_).close(now);
  actions_.emplace_back(Foretell{std::move(result)});
}

void Supervisor::end_attempt(Time now) {
  std::optional<Failure> failure = condemned_ ? condemned_ : attempt_->failure();
  if (failure) failure = recurrence_.judge(*failure);
  succeeded_ = attempt_->has_succeeded() && !condemned_;
  young_deaths_ = failure && now - phase_began_ < kYoung ? young_deaths_ + 1 : 0;
  leftovers_ = attempt_->leftovers();
  const bool is_recorded = foretold_attempt_ == attempt_->number();
  attempt_.reset();
  copies_.end_attempt();
  has_state_changed_ = true;
  phase_began_ = now;
  tell_at_ = now + kTellAfterChange;
  grow_at_ = kNever;
  // A scheduler signals every process at once, and a rank's end can arrive before our own signal.
  if (failure && interrupt_ && failure->exit_code == 128 + interrupt_->signal) failure.reset();
  if (failure) ledger_.note_failure(*failure);
  if (failure && !is_recorded) record_failure(*failure);
  if (succeeded_ || interrupt_) return finish(failure);
  if (failure) plan_restart(*failure, now);
}

void Supervisor::plan_restart(const Failure& failure, Time now) {
  strikes_.note(failure, line_up_);
  if (failure.kind == FailureKind::kNodeLost && has_enough_nodes()) {
    judge_host();
    actions_.emplace_back(
        Say{strf("going on with {}", count_of(std::ssize(roster_.line_up()), "node")),
            /*to_all_nodes=*/true});
    return;
  }
  if (is_final(failure)) return finish(failure);
  const int doublings = std::min(young_deaths_ - kImmediateRestarts - 1, 30);
  const Duration backoff =
      doublings < 0 ? 0s : std::min(kFirstBackoff * (1 << doublings), options_.max_backoff);
  not_before_ = now + backoff;
  actions_.emplace_back(Say{
      strf("{} {}; restart {} of {}{}", failure.subject(), failure.detail(), ++restarts_,
           options_.max_restarts, backoff > 0s ? " in " + format_seconds(to_seconds(backoff)) : ""),
      /*to_all_nodes=*/true});
  if (const std::int64_t step = recurrence_.wanted_until(); step > 0) {
    actions_.emplace_back(
        Say{strf("going back to the last good state, to watch the steps up to {}", step)});
  }
  judge_host();
}

void Supervisor::judge_host() {
  const std::string& name = strikes_.name();
  if (!strikes_.is_out(/*is_last_try=*/restarts_ > 0 && restarts_ == options_.max_restarts) ||
      !roster_.can_do_without(name) || !roster_.leave_out(name))
    return;
  record("node_left_out", {{"host", name}});
  actions_.emplace_back(Say{strf("leaving out {}, which was the root cause {} times in a row",
                                 printable(name), strikes_.count()),
                            /*to_all_nodes=*/true});
}

// A leaver holds a part of the last snapshot, so it stays until others have that on their disks.
void Supervisor::dismiss_leavers(Time now) {
  std::erase_if(leavers_, [this, now](const auto& leaver) {
    if (commits_.took_part(leaver.first) && (attempt_ || !secure_state(now))) return false;
    copies_.on_node_lost(leaver.first);
    actions_.emplace_back(
        Dismiss{leaver.first, verdict(Verdict::Status::kStopped, 128 + leaver.second)});
    return true;
  });
}

Verdict Supervisor::verdict(Verdict::Status status, int exit_code) const {
  return {.status = status,
          .exit_code = exit_code,
          .restarts = restarts_,
          .world_size = world_size_,
          .left_out = roster_.left_out(),
          .warning = warning_};
}

void Supervisor::finish(std::optional<Failure> failure) {
  is_ending_ = has_state_changed_ = true;
  failure_ = std::move(failure);
}

Verdict Supervisor::judge(const std::optional<Failure>& failure, bool has_succeeded) const {
  Verdict result = failure         ? verdict(Verdict::Status::kFailed, failure->exit_code)
                   : has_succeeded ? verdict(Verdict::Status::kSucceeded, 0)
                                   : verdict(Verdict::Status::kStopped, 128 + interrupt_->signal);
  result.failure = failure;
  result.lost_saves = commits_.lost_saves();
  result.leftovers = leftovers_;
  result.findings = checks_.found();
  return result;
}

void Supervisor::conclude(Time now) {
  has_ended_ = true;
  // Who gives up the save of a job that is being stopped knows that it is lost.
  if (const auto lost = commits_.last_checkpoint_lost();
      lost && !failure_ && (succeeded_ || !has_given_up_))
    failure_ = {.kind = FailureKind::kCheckpointLost, .rank = std::nullopt, .how = *lost};
  if (!mirror_problem_.empty() && !failure_ && (succeeded_ || !has_given_up_)) {
    failure_ = {.kind = FailureKind::kCheckpointLost, .rank = std::nullopt, .how = mirror_problem_};
  } else if (!mirror_problem_.empty() && (!failure_ || failure_->how != mirror_problem_)) {
    actions_.emplace_back(Say{"warning: " + mirror_problem_});
  }
  Verdict result = judge(failure_, succeeded_);
  result.accounts = ledger_.close(now);
  record("job_finished", {{"status", name_of(result.status)}, {"exit_code", result.exit_code}});
  actions_.emplace_back(Finish{std::move(result)});
}

void Supervisor::record(const std::string& event, Record::Fields fields) {
  actions_.emplace_back(Record{event,
                               std::max(next_attempt_ - 1, adoption_ ? 0 : options_.first_attempt),
                               std::move(fields)});
}

}  // namespace dtrain::launch
