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

Failure gathering_failure(std::string how, int exit_code) {
  return {.kind = FailureKind::kRendezvous,
          .rank = std::nullopt,
          .how = std::move(how),
          .exit_code = exit_code};
}

}  // namespace

Supervisor::Supervisor(SupervisorOptions options, Time now)
    : options_(std::move(options)),
      nodes_(options_.membership, actions_, now),
      watchdog_(options_.hangs),
      copies_(options_.keeps_copies, actions_),
      commits_(options_.known_checkpoints, copies_, actions_),
      ledger_(now),
      next_attempt_(options_.first_attempt),
      mirror_(options_.has_mirror) {}

std::optional<std::string> Supervisor::on_join(const Node& node, Time now,
                                               const Succession* succession) {
  std::optional<std::string> refusal = add(node, now, succession);
  advance(now);
  return refusal;
}

std::optional<std::string> Supervisor::add(const Node& node, Time now,
                                           const Succession* succession) {
  if (is_ending()) return "the job is ending";
  if (auto refusal = nodes_.add(node, now)) return refusal;
  if (succession != nullptr) adopt(*succession, now);
  const MembershipOptions& membership = options_.membership;
  if (membership.nodes_can_return || membership.max_nodes > 1)
    record("node_joined", {{"host", node.host}, {"ranks", node.ranks}});
  copies_.on_join(node, /*is_spare=*/attempt_.has_value());
  has_state_changed_ = has_state_changed_ || has_started_an_attempt();
  if (attempt_ && std::ssize(roster().line_up()) > attempt_->node_count()) {
    grow_at_ = std::min(grow_at_,
                        roster().size() >= membership.max_nodes ? now : now + membership.last_call);
  } else if (attempt_) {
    actions_.emplace_back(Say{printable(node.host) + " has joined, and stands by as a spare"});
    for (const Node& running :
         std::exchange(may_restart_, true) ? std::vector<Node>() : nodes_.last_line_up())
      actions_.emplace_back(Command{running.id, ExpectRestart{}});
    warm_spares();
  }
  return std::nullopt;
}

void Supervisor::adopt(const Succession& succession, Time now) {
  const JobState& state = succession.state;
  // A node that comes late may still know of an attempt that the others never heard of.
  const int last_attempt = std::max(state.next_attempt - 1, 0);
  next_attempt_ = std::max(next_attempt_, state.next_attempt);
  has_state_changed_ = true;
  if (has_started_an_attempt()) return;
  const bool is_first = !nodes_.has_adopted();
  copies_.adopt(state.marks, next_attempt_);
  if (!nodes_.on_return(succession, {options_.timeouts.heartbeat}, now)) return;
  const bool costs_restart = state.takeover == JobState::Takeover::kCostsRestart;
  restarts_ = state.restarts + (costs_restart ? 1 : 0);
  if (state.has_begun) options_.launch = state.launch;
  checks_.adopt(state.findings);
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
  const bool has_begun = nodes_.has_begun();
  const bool is_elected = membership.authority == Authority::Basis::kElection;
  const bool has_restart = restarts_ < options_.max_restarts;
  Takeover takeover = has_restart ? Takeover::kCostsRestart : Takeover::kNone;
  if (is_elected ? !has_begun || roster().size() > membership.min_nodes : has_restart && !has_begun)
    takeover = Takeover::kFree;
  if (!options_.may_be_taken_over || is_ending()) takeover = Takeover::kNone;
  return {takeover,         has_begun,           attempt_.has_value(),
          next_attempt_,    restarts_,           roster().size(),
          commits_.known(), roster().left_out(), ledger_.balance(now),
          options_.launch,  checks_.found(),     copies_.marks()};
}

void Supervisor::on_report(NodeId node, const NodeReport& report, Time now) {
  const auto* const ended = std::get_if<RankEnded>(&report);
  if (attempt_ && ended != nullptr && ended->attempt == attempt_->number() && ended->rank == 0 &&
      ended->end.work) {
    ledger_.note_work(*ended->end.work, now);
  }
  if (const auto* const snapshot = std::get_if<SnapshotReport>(&report);
      snapshot != nullptr && phase_ != Phase::kEnded) {
    commits_.on_report(node, *snapshot, now);
    const auto* const save = std::get_if<runtime::SaveEnded>(snapshot);
    has_state_changed_ = has_state_changed_ || (save != nullptr && save->is_home);
  }
  if (const auto* const copy = std::get_if<runtime::CopyReport>(&report);
      copy != nullptr && phase_ != Phase::kEnded)
    has_state_changed_ = copies_.on_report(node, *copy, now) || has_state_changed_;
  if (phase_ != Phase::kEnded) on_probes_report(report, now);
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
  for (const Node& spare : roster().all()) {
    if (spare.id == node)
      record("spare_ready",
             {{"host", spare.host}, {"pid", ready->pid}, {"memory_bytes", ready->memory_bytes}});
  }
}

void Supervisor::warm_spares() {
  const int nodes = static_cast<int>(nodes_.last_line_up().size());
  for (const Node& node : roster().all()) {
    if (!attempt_ || attempt_->includes(node.id)) continue;
    const Placement last{
        next_attempt_, nodes - 1, nodes,          std::max(world_size_ - node.ranks, 0),
        world_size_,   {},        options_.launch};
    actions_.emplace_back(Command{node.id, StandBy{last, imports_}});
  }
}

void Supervisor::on_node_lost(NodeId node, const std::string& reason, Time now) {
  if (phase_ == Phase::kEnded) return;
  commits_.on_node_lost(node, now);
  copies_.on_node_lost(node);
  on_node_broken(node, reason, now);
}

void Supervisor::on_node_broken(NodeId node, const std::string& reason, Time now) {
  if (phase_ == Phase::kEnded) return;
  leavers_.erase(node);
  if (const auto lost = nodes_.remove(node, now);
      lost && (options_.membership.max_nodes > 1 || options_.membership.nodes_can_return)) {
    has_state_changed_ = has_state_changed_ || has_started_an_attempt();
    actions_.emplace_back(Say{strf("lost the node {}: {}", printable(lost->host), reason)});
    record("node_lost", {{"host", lost->host}, {"detail", reason}});
  }
  if (attempt_) attempt_->on_node_lost(node, reason, now);
  advance(now);
}

void Supervisor::on_node_interrupted(NodeId node, int signal, Time now) {
  if (is_ending()) return;
  const bool is_needed = attempt_ && attempt_->includes(node);
  if (is_needed && roster().size() <= options_.membership.min_nodes && !leavers_.contains(node))
    return on_interrupt(signal, now);
  const auto leaver = nodes_.remove(node, now);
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
  if (phase_ == Phase::kEnded) return;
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
  if (phase_ == Phase::kEnding) {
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
  if (phase_ >= Phase::kEnding || has_started_an_attempt()) return;
  finish(gathering_failure(problems, kExitBadInput));
  advance(now);
}

void Supervisor::on_mirror_ready(const KnownCheckpoints& fetched, Time now) {
  if (!mirror_.is_starting()) return;
  mirror_.on_ready();
  nodes_.begin_gathering(now);
  commits_.adopt(fetched, next_attempt_);
  advance(now);
}

void Supervisor::on_mirror_ended(const std::string& problem, Time now) {
  if (mirror_.is_starting()) {
    mirror_.on_ended("");
    return abandon("cannot use " + problem, now);
  }
  if (mirror_.on_ended(problem)) {
    condemn(FailureKind::kCheckpointLost, mirror_.problem(), now);
    if (!attempt_ && phase_ < Phase::kEnding) finish(std::nullopt);
  }
  advance(now);
}

void Supervisor::give_way(Time now) {
  phase_ = Phase::kGivingWay;
  if (attempt_) attempt_->kill(now);
  commits_.give_up("the job goes on from later state", now);
  copies_.give_up();
}

void Supervisor::on_tick(Time now) {
  if (attempt_) attempt_->on_tick(now);
  advance(now);
}

Time Supervisor::deadline() const {
  if (phase_ == Phase::kEnded) return kNever;
  const Time copies = std::min(copies_.deadline(), commits_.deadline());
  if (attempt_) return std::min({attempt_->deadline(), grow_at_, copies, checks_.deadline()});
  if (saves_due_at_ != kNever || copies != kNever) return std::min(saves_due_at_, copies);
  return mirror_.is_awaited() ? mirror_.deadline() : nodes_.deadline();
}

void Supervisor::advance(Time now) {
  if (phase_ == Phase::kEnded) return;
  if (now >= saves_due_at_) {
    commits_.give_up("it took too long", now);
    copies_.give_up();
  }
  if (attempt_ && now >= grow_at_) {
    grow_at_ = kNever;
    // Once a rank has finished, the job is about to, and starting over would only lose its work.
    if (attempt_->is_in_full_swing() && std::ssize(roster().line_up()) > attempt_->node_count()) {
      actions_.emplace_back(
          Say{strf("growing to {}", count_of(std::ssize(roster().line_up()), "node"))});
      attempt_->stop(SIGTERM, now);
    }
  }
  if (attempt_) tell_findings(attempt_->is_over() ? kNever : now, now);
  if (attempt_ && attempt_->awaits_only_writers() && !condemned_) foretell(now);
  if (attempt_ && attempt_->is_over()) end_attempt(now);
  copies_.advance(now);
  if (!commits_.is_saving() && !copies_.is_writing()) saves_due_at_ = kNever;
  if (phase_ < Phase::kEnding) dismiss_leavers(now);
  if (!attempt_ && phase_ == Phase::kWorking && !mirror_.is_starting()) gather(now);
  copies_.advance(now);
  const Duration patience = has_given_up_ ? Duration() : options_.timeouts.save;
  if (phase_ == Phase::kEnding && secure_state(now) &&
      mirror_.finish(commits_.known(), patience, actions_, now))
    conclude(now);
}

/// Returns whether that is done. Ranks that have succeeded have asked for all that they wanted.
bool Supervisor::save_snapshots(Time now) {
  commits_.save_all({.only_owed = succeeded_, .tries_again = phase_ == Phase::kEnding}, now);
  if (!commits_.is_saving()) return true;
  saves_due_at_ = std::min(saves_due_at_, now + options_.timeouts.save);
  return false;
}

/// Returns whether the newest state is on the disks of two nodes, as far as that can be done.
bool Supervisor::secure_state(Time now) {
  if (!save_snapshots(now)) return false;
  if (phase_ == Phase::kEnding && !succeeded_ && copies_.is_recovering() && roster().size() > 0) {
    if (!copies_.list_holdings(now, options_.timeouts.heartbeat)) return false;
    copies_.save_from_copies(roster().line_up().at(0).id);
  }
  if (!copies_.is_writing()) return true;
  saves_due_at_ = std::min(saves_due_at_, now + options_.timeouts.save);
  return false;
}

void Supervisor::start_attempt(Time now) {
  const std::vector<Node> nodes = roster().line_up();
  const bool keeps_snapshots = commits_.would_keep_snapshots(nodes);
  if (!leavers_.empty() || (!keeps_snapshots && !save_snapshots(now))) return;
  if (!keeps_snapshots || copies_.is_recovering()) {
    const LeaseTerms terms{options_.timeouts.heartbeat};
    const bool has_saved = !commits_.known().empty() && options_.membership.nodes_can_return;
    if (!copies_.list_holdings(now, terms.timeout) ||
        copies_.awaits_state(
            now, terms.loyalty(),
            has_saved ? std::optional(options_.membership.join_timeout) : std::nullopt))
      return;
  }
  const bool is_first_of_job = !nodes_.has_begun();
  const int number = next_attempt_++;
  attempt_began_ = now;
  saves_due_at_ = kNever;
  has_state_changed_ = true;
  nodes_.begin_attempt(nodes);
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
      options_.membership.min_nodes < std::max(options_.membership.max_nodes, roster().size());
  attempt_.emplace(std::move(start), nodes, options_.timeouts, watchdog_, actions_, now);
  world_size_ = attempt_->world_size();
  checks_.begin_attempt(world_size_);
  warm_spares();
}

void Supervisor::gather(Time now) {
  if (nodes_.may_start(now)) return start_attempt(now);
  copies_.stop_listing();
  if (auto why = nodes_.keep_waiting(now)) finish(gathering_failure(std::move(*why), 1));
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
         (!nodes_.has_enough() && !options_.membership.nodes_can_return);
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
  young_deaths_ = failure && now - attempt_began_ < kYoung ? young_deaths_ + 1 : 0;
  leftovers_ = attempt_->leftovers();
  const bool is_recorded = foretold_attempt_ == attempt_->number();
  attempt_.reset();
  copies_.end_attempt();
  has_state_changed_ = true;
  nodes_.begin_gathering(now);
  grow_at_ = kNever;
  // A scheduler signals every process at once, and a rank's end can arrive before our own signal.
  if (failure && interrupt_ && failure->exit_code == 128 + interrupt_->signal) failure.reset();
  if (failure) ledger_.note_failure(*failure);
  if (failure && !is_recorded) record_failure(*failure);
  if (succeeded_ || interrupt_) return finish(failure);
  if (failure && phase_ == Phase::kWorking) plan_restart(*failure, now);
}

void Supervisor::plan_restart(const Failure& failure, Time now) {
  const auto judge_host = [&] {
    const bool is_last_try = restarts_ > 0 && restarts_ == options_.max_restarts;
    if (const auto name = nodes_.judge_host(failure, is_last_try))
      record("node_left_out", {{"host", *name}});
  };
  if (failure.kind == FailureKind::kNodeLost && nodes_.has_enough()) {
    judge_host();
    actions_.emplace_back(
        Say{strf("going on with {}", count_of(std::ssize(roster().line_up()), "node")),
            /*to_all_nodes=*/true});
    return;
  }
  if (is_final(failure)) return finish(failure);
  const int doublings = std::min(young_deaths_ - kImmediateRestarts - 1, 30);
  const Duration backoff =
      doublings < 0 ? 0s : std::min(kFirstBackoff * (1 << doublings), options_.max_backoff);
  nodes_.begin_gathering(now, backoff);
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
          .left_out = roster().left_out(),
          .warning = warning_};
}

void Supervisor::finish(std::optional<Failure> failure) {
  phase_ = Phase::kEnding;
  has_state_changed_ = true;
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
  phase_ = Phase::kEnded;
  // Who gives up the save of a job that is being stopped knows that it is lost.
  if (const auto lost = commits_.last_checkpoint_lost();
      lost && !failure_ && (succeeded_ || !has_given_up_))
    failure_ = {.kind = FailureKind::kCheckpointLost, .rank = std::nullopt, .how = *lost};
  if (!mirror_.problem().empty() && !failure_ && (succeeded_ || !has_given_up_)) {
    failure_ = {
        .kind = FailureKind::kCheckpointLost, .rank = std::nullopt, .how = mirror_.problem()};
  } else if (!mirror_.problem().empty() && (!failure_ || failure_->how != mirror_.problem())) {
    actions_.emplace_back(Say{"warning: " + mirror_.problem()});
  }
  Verdict result = judge(failure_, succeeded_);
  result.accounts = ledger_.close(now);
  record("job_finished", {{"status", name_of(result.status)}, {"exit_code", result.exit_code}});
  actions_.emplace_back(Finish{std::move(result)});
}

void Supervisor::record(const std::string& event, Record::Fields fields) {
  actions_.emplace_back(
      Record{event, std::max(next_attempt_ - 1, nodes_.has_adopted() ? 0 : options_.first_attempt),
             std::move(fields)});
}

}  // namespace dtrain::launch
