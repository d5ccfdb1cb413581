#include "launcher/supervisor/attempt.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "dtrain/signals.h"
#include "dtrain/text.h"
#include "launcher/supervisor/blame.h"
#include "launcher/supervisor/straggler.h"

namespace dtrain::launch {

Attempt::Attempt(StartRanks start, const std::vector<Node>& nodes, const Timeouts& timeouts,
                 Watchdog& watchdog, Actions& actions, Time now)
    : number_(start.placement.attempt),
      timeouts_(timeouts),
      watchdog_(watchdog),
      actions_(actions) {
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
  watchdog_.begin_attempt();
  await_next_look(now);
}

void Attempt::on_report(NodeId node, const NodeReport& report, Time now) {
  if (is_over() || !busy_nodes_.contains(node) || !is_about_own_ranks(node, report)) return;
  notice_suspension(now);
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
    return about.rank >= first && about.rank < end && !exited_.contains(about.rank);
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
  const bool was_suspended = paused.signal == 0 && is_suspended();
  history(paused.rank).paused_by = paused.signal;
  if (paused.signal != 0) {
    pauses_.insert({paused.rank, {now}});
    return;
  }
  if (was_suspended) {
    // The ranks of a suspended job are woken one after another.
    for (auto& pause : pauses_) pause.second.since = now;
    watchdog_.excuse_all();
  }
  if (const auto pause = pauses_.extract(paused.rank); pause && pause.mapped().is_told) {
    actions_.emplace_back(Say{strf("rank {} runs again", paused.rank)});
    record("worker_resumed", paused.rank);
  }
}

void Attempt::handle(NodeId /*node*/, const RankEnded& ended, Time now) {
  exited_.insert(ended.rank);
  pauses_.erase(ended.rank);
  record("worker_exited", ended.rank, {{"exit_code", ended.end.status()}});
  const auto failing = failing_.extract(ended.rank);
  if (RankHistory& known = history(ended.rank); known.end) {
    if (!known.end->abort_code) return;
    known.end->stderr_tail = ended.end.stderr_tail;
    known.diagnosis = diagnose(*known.end);
    return;
  }
  note_end(ended.rank, ended.end, failing ? failing.mapped().order : ++last_order_);
  if (state_ < State::kStopping) respond_to_end(ended.rank, now);
}

void Attempt::on_mpi_abort(int rank, std::int64_t code, Time now) {
  if (state_ >= State::kStopping || history(rank).end) return;
  const auto failing = failing_.find(rank);
  RankEnd end = failing == failing_.end() ? RankEnd{} : failing->second.end;
  end.exit_code = static_cast<int>(code & 255);
  end.abort_code = code;
  note_end(rank, end, ++last_order_);
  respond_to_end(rank, now);
}

void Attempt::note_end(int rank, const RankEnd& end, int order) {
  RankHistory& ended = history(rank);
  ended.end = end;
  ended.end_order = order;
  ended.was_asked_to_stop = state_ >= State::kStopping;
  if (!end.succeeded()) ended.diagnosis = diagnose(end);
  ++ended_;
}

void Attempt::respond_to_end(int rank, Time now) {
  const auto& diagnosis = history(rank).diagnosis;
  failed_ = failed_ || diagnosis;
  const bool is_own_failure = diagnosis && diagnosis->kind != FailureKind::kLostPeer;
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

void Attempt::handle(NodeId /*node*/, const RankFailing& failing, Time now) {
  if (state_ >= State::kStopping || history(failing.rank).end) return;
  failing_.erase(failing.rank);
  if (failing.end) failing_[failing.rank] = {*failing.end, now, ++last_order_};
}

void Attempt::take_foreseen_end(int rank) {
  if (!history(rank).end) note_end(rank, failing_.at(rank).end, failing_.at(rank).order);
}

void Attempt::watch_failing(Time now) {
  for (const auto& [rank, failing] : failing_) {
    if (state_ >= State::kStopping || history(rank).end || now < failing.since + timeouts_.linger)
      continue;
    actions_.emplace_back(Say{
        strf("rank {} has failed, and {} later a thread or an exit handler still holds its process",
             rank, format_seconds(to_seconds(timeouts_.linger)))});
    take_foreseen_end(rank);
    respond_to_end(rank, now);
  }
}

void Attempt::handle(NodeId /*node*/, const StandbyReady& ready, Time /*now*/) {
  actions_.emplace_back(Record{"standby_ready",
                               number_,
                               {{"rank", ready.rank},
                                {"pid", ready.pid},
                                {"host", history(ready.rank).host},
                                {"memory_bytes", ready.memory_bytes}}});
}

void Attempt::handle(NodeId node, const RanksInspected& inspected, Time now) {
  const bool is_looking = state_ == State::kRunning || state_ == State::kInspecting;
  if (!is_looking || inspected.depth < awaited_depth_ || !awaited_nodes_.contains(node)) return;
  for (const RankProgress& progress : inspected.ranks) history(progress.rank).progress = progress;
  stop_awaiting(node, now);
}

void Attempt::stop_awaiting(NodeId node, Time now) {
  if (awaited_nodes_.erase(node) == 0 || !awaited_nodes_.empty()) return;
  if (state_ == State::kInspecting) stop(SIGTERM, now);
  if (state_ == State::kRunning) check_progress(now);
}

void Attempt::handle(NodeId /*node*/, const StillWriting& writing, Time /*now*/) {
  if (!writers_.insert(writing.who).second) return;
  actions_.emplace_back(Say{strf("{} is still writing, and has up to {} (--shutdown-timeout)",
                                 writing.who, format_seconds(to_seconds(timeouts_.grace)))});
}

void Attempt::handle(NodeId node, const LeftoversEnded& ended, Time /*now*/) {
  for (const std::string& name : ended.names)
    leftovers_.push_back({history(spans_.at(node).first).host, name, is_being_killed()});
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
  for (const auto& [rank, failing] : failing_) {
    if (state_ < State::kStopping && !at(ranks_, rank).end)
      next = std::min(next, failing.since + timeouts_.linger);
  }
  return next;
}

Time Attempt::deadline_of(const Pause& pause) const {
  if (state_ != State::kRunning) return kNever;
  const auto limit = watchdog_.limit();
  const Time hang = limit && !is_suspended() ? pause.since + *limit : kNever;
  return pause.is_told ? hang : std::min(hang, pause.since + timeouts_.pause);
}

void Attempt::on_tick(Time now) {
  notice_suspension(now);
  watch_failing(now);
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
      await_next_look(now);
      return awaited_nodes_.empty() ? request_progress(watchdog_.depth_of_next_look()) : void();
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

// A clock that went on while this process did not means that the job was suspended as a whole.
void Attempt::notice_suspension(Time now) {
  constexpr Duration kLate = std::chrono::milliseconds(500);
  if (state_ != State::kRunning || now - kLate <= deadline_) return;
  watchdog_.excuse(now - looked_at_);
  for (auto& pause : pauses_) pause.second.since = now;
  for (auto& failing : failing_) failing.second.since = now;
  await_next_look(now);
}

void Attempt::await_next_look(Time now) {
  const auto wait = watchdog_.until_next_look();
  looked_at_ = now;
  deadline_ = wait ? now + *wait : kNever;
}

int Attempt::survey(Depth depth) {
  tell_nodes(InspectRanks{number_, depth});
  return static_cast<int>(busy_nodes_.size());
}

void Attempt::request_progress(Depth depth) {
  awaited_nodes_ = busy_nodes_;
  awaited_depth_ = depth;
  survey(depth);
}

void Attempt::check_progress(Time now) {
  if (is_suspended()) watchdog_.excuse_all();
  const Watchdog::Finding finding =
      watchdog_.look(ranks_, ranks_where(ranks_, [](const auto& rank) { return !rank.end; }));
  await_next_look(now);
  if (finding == Watchdog::Finding::kHung) {
    const Duration idle =
        watchdog_.learns() ? watchdog_.idle() : watchdog_.limit().value_or(Duration{});
    actions_.emplace_back(
        Say{strf("no rank has made progress for {} (--hang-timeout{})",
                 format_seconds(to_seconds(idle)), watchdog_.learns() ? " auto" : "")});
    inspect(now);
  } else if (finding == Watchdog::Finding::kStalled && stall_.empty()) {
    awaited_depth_ == Depth::kStacks ? tell_of_stall() : request_progress(Depth::kStacks);
  } else if (!stall_.empty() && watchdog_.idle() < stalled_for_) {
    stall_.clear();
    actions_.emplace_back(Say{"the job is making progress again"});
    actions_.emplace_back(Record{"stall_ended", number_});
  }
}

void Attempt::tell_of_stall() {
  Failure cause = find_straggler(ranks_);
  // It may only be evaluating or saving.
  if (cause.how.starts_with("hangs")) cause.how.replace(0, 5, "shows no progress");
  stall_ = strf("{} {}", cause.subject(), cause.detail());
  stalled_for_ = watchdog_.idle();
  actions_.emplace_back(
      Say{strf("no rank has made progress for {}; {}\n{}", format_seconds(to_seconds(stalled_for_)),
               watchdog_.limit() ? "the attempt will fail if that goes on"
                                 : "the job is left running (--hang-timeout auto would end it)",
               describe_cause(cause, ""))});
  record("stall_began", cause.rank.value_or(0), {{"detail", cause.detail()}});
}

void Attempt::inspect(Time now) {
  failed_ = true;
  enter(State::kInspecting, now + timeouts_.inspect);
  request_progress(Depth::kStacks);
}

void Attempt::stop(int signal, Time now) {
  if (state_ >= State::kStopping) return;
  // What the signal does to a rank that was already failing is beside the point.
  for (const auto& failing : failing_) {
    if (failed_ || lost_node_) take_foreseen_end(failing.first);
  }
  stall_.clear();
  tell_nodes(StopRanks{number_, signal, failed_ || lost_node_.has_value(), succeeded_});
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
  std::vector<int> living;
  for (int rank = 0; rank < world_size(); ++rank) {
    if (!exited_.contains(rank)) living.push_back(rank);
  }
  return living;
}

}  // namespace dtrain::launch
