#include "launcher/supervisor/attempt.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "dtrain/signals.h"
#include "dtrain/text.h"
#include "launcher/supervisor/blame.h"

namespace dtrain::launch {

Attempt::Attempt(StartRanks start, const std::vector<Node>& nodes, const Timeouts& timeouts,
                 Actions& actions, Time now)
    : number_(start.placement.attempt), timeouts_(timeouts), actions_(actions) {
  for (const Node& node : nodes)
    ranks_.insert(ranks_.end(), static_cast<std::size_t>(node.ranks), {.host = node.host});
  Placement& placement = start.placement;
  placement.node_count = static_cast<int>(nodes.size());
  placement.world_size = world_size();
  actions_.emplace_back(Record{
      "attempt_started", number_, {{"world_size", world_size()}, {"nodes", placement.node_count}}});
  for (const Node& node : nodes) {
    busy_nodes_.insert(node.id);
    spans_[node.id] = {placement.first_rank, placement.first_rank + node.ranks};
    actions_.emplace_back(Command{node.id, start});
    placement.node_rank += 1;
    placement.first_rank += node.ranks;
  }
  if (timeouts_.hang) deadline_ = now + *timeouts_.hang;
}

void Attempt::on_report(NodeId node, const NodeReport& report, Time now) {
  if (is_over() || !busy_nodes_.contains(node) || !is_about_own_ranks(node, report)) return;
  std::visit(
      [&](const auto& message) {
        if constexpr (requires { handle(node, message, now); }) {
          if (message.attempt == number_) handle(node, message, now);
        }
      },
      report);
}

bool Attempt::is_about_own_ranks(NodeId node, const NodeReport& report) const {
  const auto is_own = [this, node](const auto& about) {
    const auto [first, end] = spans_.at(node);
    return about.rank >= first && about.rank < end && !at(ranks_, about.rank).end;
  };
  if (const auto* const all = std::get_if<RanksInspected>(&report))
    return std::ranges::all_of(all->ranks, is_own);
  return std::visit(
      [&](const auto& message) {
        if constexpr (requires { message.rank; }) return is_own(message);
        return true;
      },
      report);
}

void Attempt::handle(NodeId /*node*/, const RankStarted& started, Time /*now*/) {
  history(started.rank).pid = started.pid;
  history(started.rank).log_dir = started.log_dir;
  record("worker_started", started.rank, {{"logs", started.log_dir}});
}

void Attempt::handle(NodeId /*node*/, const RankPaused& paused, Time now) {
  if (state_ >= State::kStopping) return;  // stopping wakes it, which must not clear its name
  history(paused.rank).paused_by = paused.signal;
  if (paused.signal != 0) {
    pauses_.insert({paused.rank, {now}});
  } else if (const auto pause = pauses_.extract(paused.rank); pause && pause.mapped().is_told) {
    actions_.emplace_back(Say{strf("rank {} runs again", paused.rank)});
    record("worker_resumed", paused.rank);
  }
}

void Attempt::handle(NodeId /*node*/, const RankEnded& ended, Time now) {
  RankHistory& rank = history(ended.rank);
  rank.end = ended.end;
  rank.end_order = ++ended_;
  rank.was_asked_to_stop = state_ >= State::kStopping;
  if (!ended.end.succeeded()) rank.diagnosis = diagnose(ended.end);
  pauses_.erase(ended.rank);
  record("worker_exited", ended.rank, {{"exit_code", ended.end.status()}});
  if (rank.was_asked_to_stop) return;

  failed_ = failed_ || rank.diagnosis;
  const bool is_own_failure = rank.diagnosis && rank.diagnosis->kind != FailureKind::kLostPeer;
  const int still_running = world_size() - ended_ - static_cast<int>(pauses_.size());
  if (is_own_failure || ended_ == world_size() || (failed_ && still_running == 0)) {
    // If all end well while their stacks are being read, it was no hang after all.
    failed_ = std::ranges::any_of(ranks_,
                                  [](const RankHistory& one) { return one.diagnosis || !one.end; });
    succeeded_ = !failed_;
    stop(SIGTERM, now);
  } else if (failed_ && state_ == State::kRunning) {
    enter(State::kSettling, now + timeouts_.settle);
  }
}

void Attempt::handle(NodeId node, const RanksInspected& inspected, Time now) {
  const bool is_awaited = state_ == (inspected.with_stacks ? State::kInspecting : State::kRunning);
  if (!is_awaited || !awaited_nodes_.contains(node)) return;
  for (const RankProgress& progress : inspected.ranks) history(progress.rank).progress = progress;
  stop_awaiting(node, now);
}

void Attempt::stop_awaiting(NodeId node, Time now) {
  if (awaited_nodes_.erase(node) == 0 || !awaited_nodes_.empty()) return;
  if (state_ == State::kInspecting) stop(SIGTERM, now);
  if (state_ == State::kRunning) check_progress(now);
}

void Attempt::handle(NodeId node, const NodeQuiet& /*quiet*/, Time /*now*/) {
  if (state_ < State::kStopping) return;
  busy_nodes_.erase(node);
  if (busy_nodes_.empty()) enter(State::kOver, kNever);
}

void Attempt::on_node_lost(NodeId node, const std::string& reason, Time now) {
  if (is_over() || busy_nodes_.erase(node) == 0) return;
  std::vector<int> lost;
  for (auto [rank, end] = spans_.at(node); rank < end; ++rank) {
    if (!history(rank).end) lost.push_back(rank);
  }
  // A node that is cut off is missed by the other ranks long before its heartbeat is.
  if (!lost.empty() && !lost_node_ && (state_ < State::kStopping || failed_)) {
    lost_node_ = history(lost[0]).as_failure(lost[0]);
    lost_node_->kind = FailureKind::kNodeLost;
    lost_node_->how = "was lost with its node: " + reason;
    lost_node_->also_failed.assign(lost.begin() + 1, lost.end());
    lost_node_->log_dir.clear();
    stop(SIGTERM, now);
  }
  stop_awaiting(node, now);
  if (busy_nodes_.empty()) enter(State::kOver, kNever);
}

Time Attempt::deadline() const {
  Time next = deadline_;
  for (const auto& pause : pauses_) next = std::min(next, deadline_of(pause.second));
  return next;
}

Time Attempt::deadline_of(const Pause& pause) const {
  if (state_ != State::kRunning) return kNever;
  const Time hang = timeouts_.hang ? pause.since + *timeouts_.hang : kNever;
  return pause.is_told ? hang : std::min(hang, pause.since + timeouts_.pause);
}

void Attempt::on_tick(Time now) {
  watch_pauses(now);
  if (now >= deadline_) on_deadline(now);
}

void Attempt::watch_pauses(Time now) {
  for (auto& [rank, pause] : pauses_) {
    if (now < deadline_of(pause)) continue;
    if (std::exchange(pause.is_told, true)) return inspect(now);
    const RankHistory& paused = history(rank);
    actions_.emplace_back(
        Say{strf("rank {0} on {1} (pid {2}) is stopped by {3}, and holds up any rank that waits "
                 "for it; kill -CONT {2} resumes it",
                 rank, printable(paused.host), paused.pid, signal_name(paused.paused_by))});
    record("worker_paused", rank, {{"signal", signal_name(paused.paused_by)}});
  }
}

void Attempt::on_deadline(Time now) {
  const std::vector<int> living = living_ranks();
  const std::string who =
      living.empty() ? "processes that the ranks left behind" : describe_ranks(living);
  switch (state_) {
    case State::kRunning:
      deadline_ = kNever;
      return request_progress(/*with_stacks=*/false);
    case State::kSettling:
      return inspect(now);
    case State::kInspecting:
      return stop(SIGTERM, now);
    case State::kStopping:
      actions_.emplace_back(Say{strf("{} did not end within {}; sending SIGKILL", who,
                                     format_seconds(to_seconds(timeouts_.grace)))});
      return kill(now);
    case State::kKilling:
      actions_.emplace_back(
          Say{strf("{} survived SIGKILL, probably stuck in a driver or a file system; not waiting "
                   "any longer",
                   who)});
      return enter(State::kOver, kNever);
    case State::kOver:
      return;
  }
}

void Attempt::request_progress(bool with_stacks) {
  awaited_nodes_ = busy_nodes_;
  tell_nodes(InspectRanks{number_, with_stacks});
}

// Often only one rank prints, so the job hangs only when all are idle.
void Attempt::check_progress(Time now) {
  const Duration limit = timeouts_.hang.value_or(Duration{});
  Duration idle = limit;
  for (const int rank : living_ranks()) {
    idle =
        std::min(idle, from_seconds(history(rank).progress.value_or(RankProgress{}).idle_seconds));
  }
  if (idle < limit) return enter(State::kRunning, now + limit - idle);
  actions_.emplace_back(Say{strf("no rank has made progress for {} (--hang-timeout)",
                                 format_seconds(to_seconds(limit)))});
  inspect(now);
}

void Attempt::inspect(Time now) {
  failed_ = true;
  enter(State::kInspecting, now + timeouts_.inspect);
  request_progress(/*with_stacks=*/true);
}

void Attempt::stop(int signal, Time now) {
  if (state_ >= State::kStopping) return;
  tell_nodes(StopRanks{number_, signal, failed_ || lost_node_.has_value()});
  enter(busy_nodes_.empty() ? State::kOver : State::kStopping, now + timeouts_.grace);
}

void Attempt::kill(Time now) {
  if (state_ >= State::kKilling) return;
  tell_nodes(KillRanks{number_});
  enter(State::kKilling, now + std::max(timeouts_.kill, timeouts_.heartbeat));
}

std::optional<Failure> Attempt::failure() const {
  if (lost_node_ && !has_own_failure(ranks_)) return lost_node_;
  return failed_ ? std::optional(assign_blame(ranks_)) : std::nullopt;
}

void Attempt::enter(State state, Time deadline) {
  state_ = state;
  deadline_ = deadline;
}

void Attempt::tell_nodes(const NodeCommand& command) {
  for (const NodeId node : busy_nodes_) actions_.emplace_back(Command{node, command});
}

void Attempt::record(const std::string& event, int rank, Record::Fields more) {
  more.insert(more.begin(),
              {{"rank", rank}, {"pid", history(rank).pid}, {"host", history(rank).host}});
  actions_.emplace_back(Record{event, number_, std::move(more)});
}

std::vector<int> Attempt::living_ranks() const {
  return ranks_where(ranks_, [](const RankHistory& rank) { return !rank.end; });
}

}  // namespace dtrain::launch
