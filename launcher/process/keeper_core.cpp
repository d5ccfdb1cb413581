#include "launcher/process/keeper_core.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>

namespace dtrain::launch::keeper {
namespace {

using namespace std::chrono_literals;

// Helpers such as Python's resource tracker end by themselves just after their rank.
constexpr Duration kTimeToFollow = 250ms;
// Only a process that is stuck in the kernel survives SIGKILL for this long.
constexpr Duration kTimeToDie = 10s;
// A rank that still has no handler after this long is mentioned, and then looked at less often.
constexpr Duration kTimeToStart = 10s;
constexpr Duration kBetweenEarlyOffers = 50ms;
constexpr Duration kBetweenLateOffers = 1s;
// A writer may pause for this long, and one that was not seen to write gets half as long to show
// it.
constexpr Duration kLongestPause = 2500ms;
// It may first have to import a library, or to compress what it writes.
constexpr Duration kTimeToPrepare = 15s;

}  // namespace

void Core::on_request(const Request& request, Time now) {
  if (!is_abandoned_) std::visit([&](const auto& one) { handle(one, now); }, request);
}

void Core::handle(const StartTemplate& /*start*/, Time /*now*/) {
  template_ = Template::kLoading;
  actions_.emplace_back(LoadTemplate{});
}

void Core::handle(const Start& start, Time /*now*/) {
  attempt_ = start.attempt;
  state_ = State::kKeeping;
  held_signals_.erase(start.local_rank);
  if (const auto pid = take_standby(start.local_rank)) return on_spawned(start.local_rank, *pid);
  unforked_.push_back(start.local_rank);
  if (template_ == Template::kNone) settle_unforked_ranks();
  if (template_ == Template::kReady) actions_.emplace_back(Fork{start.local_rank});
}

void Core::handle(const Signal& signal, Time now) {
  for (const auto& [pid, rank] : ranks_) {
    if (signal.needs_handler) held_signals_[rank].insert(signal.signal);
    if (!signal.needs_handler) actions_.emplace_back(SendSignal{pid, signal.signal});
  }
  if (!signal.needs_handler) return;
  for (const int rank : unforked_) held_signals_[rank].insert(signal.signal);
  mention_at_ = std::min(mention_at_, now + kTimeToStart);
  offer_held_signals(now);
}

void Core::handle(const Stop& stop, Time now) {
  attempt_ = stop.attempt;
  stop_signal_ = stop.signal;
  state_ = State::kStopping;
  if (template_ == Template::kLoading) settle_unforked_ranks();
  end_the_idle(now);
  if (has_ranks()) return;
  state_ = State::kFollowing;
  sweep_at_ = now + kTimeToFollow;
  spares_leftovers_ = stop.after_success;
  if (spares_leftovers_) look_at_ = now;
}

void Core::handle(const Lingers& lingers, Time now) {
  const auto rank =
      std::ranges::find(ranks_, lingers.local_rank, &decltype(ranks_)::value_type::second);
  if (rank == ranks_.end() || stopped_groups_.contains(rank->first)) return;
  if (lingers.does) {
    watched_[rank->first] = {now, now + (kLongestPause / 2)};
    // Most ranks are done with their exit handlers before this.
    look_at_ = std::min(look_at_, now + (kTimeToFollow / 5));
  } else if (const auto found = watched_.find(rank->first); found != watched_.end()) {
    // Python closes the files that were left open only as it ends.
    found->second.is_done = true;
    if (!found->second.has_written) watched_.erase(found);
    if (state_ == State::kStopping) end_the_idle(now);
  }
}

void Core::look(Time now) {
  LookForWrites look;
  for (const auto& rank : ranks_) {
    if (watched_.contains(rank.first) && !stopped_groups_.contains(rank.first))
      look.ranks.push_back(rank.first);
  }
  const bool is_needed = state_ == State::kFollowing ? spares_leftovers_ : !look.ranks.empty();
  look_at_ = is_needed && state_ != State::kKilling ? now + kTimeToFollow : kNever;
  if (look_at_ != kNever) actions_.emplace_back(std::move(look));
}

void Core::on_looked(const std::map<pid_t, Seen>& found, Time now) {
  std::erase_if(watched_, [&](const auto& one) { return !found.contains(one.first); });
  for (const auto& [pid, seen] : found) {
    const auto [work, nap] = seen;
    const Time first_chance = work == Work::kNone ? now : now + (kLongestPause / 2);
    Watched& one = watched_.try_emplace(pid, Watched{now, first_chance}).first->second;
    if (one.is_done) continue;
    // It may write when it wakes. A loop that only sleeps gets just its first turn.
    if (nap > Duration() && !std::exchange(one.has_napped, true))
      one.spared_until = std::max(one.spared_until, now + nap + kTimeToFollow);
    one.has_written = one.has_written || work == Work::kWrites;
    if (work == Work::kWrites) one.spared_until = std::max(one.spared_until, now + kLongestPause);
    if (work == Work::kComputes && (one.has_written || now < one.since + kTimeToPrepare))
      one.spared_until = std::max(one.spared_until, now + (kLongestPause / 2));
  }
  if (state_ == State::kStopping || (state_ == State::kFollowing && sweep_at_ == kNever))
    end_the_idle(now);
}

void Core::end_the_idle(Time now) {
  std::set<pid_t> writers;
  for (auto& [pid, one] : watched_) {
    if (now >= one.spared_until) continue;
    writers.insert(pid);
    if (one.has_written && !std::exchange(one.is_told, true))
      report(StillWriting{attempt_, is_rank(pid) ? ranks_.at(pid) : -1});
  }
  for (const auto& rank : ranks_) {
    if (!writers.contains(rank.first) && !stopped_groups_.contains(rank.first))
      stop_rank(rank.first);
  }
  if (state_ != State::kFollowing) return;
  actions_.emplace_back(Sweep{attempt_, stopped_groups_, writers});
  if (writers.empty()) state_ = State::kSweeping;
}

void Core::handle(const Kill& kill, Time /*now*/) {
  attempt_ = kill.attempt;
  // The writers that have run out of time are named in this way.
  if (state_ == State::kFollowing && spares_leftovers_) sweep();
  state_ = State::kKilling;
  if (is_forking()) on_template_gone("the template process did not answer");
  settle_unforked_ranks();
}

void Core::handle(const Deadline& deadline, Time now) {
  lease_ends_at_ = Time(std::chrono::nanoseconds(deadline.steady_nanoseconds));
  patience_ = std::chrono::nanoseconds(deadline.patience_nanoseconds);
  if (needs_lease() && attempt_ < deadline.first_attempt) handle(Kill{attempt_}, now);
  if (held_) held_->reset(now);
  watch_lease(now);
}

// A lease also runs out when the whole job is suspended, so the ranks are stopped and not killed.
void Core::watch_lease(Time now) {
  if (now < lease_ends_at_ || !needs_lease()) {
    if (held_ && state_ != State::kKilling) actions_.emplace_back(SignalAll{SIGCONT});
    held_.reset();
  } else if (!held_) {
    held_.emplace(patience_, now);
    actions_.emplace_back(SignalAll{SIGSTOP});
  } else if (now >= held_->deadline() && held_->is_too_long(now)) {
    on_agent_gone(now);
  }
}

void Core::handle(const StartStandby& standby, Time /*now*/) {
  actions_.emplace_back(SpawnStandby{standby.start.local_rank});
}

void Core::handle(const DropStandby& drop, Time /*now*/) {
  if (const auto pid = take_standby(drop.local_rank)) {
    standbys_[*pid] = -1;
    actions_.emplace_back(KillChild{*pid});
  }
}

std::optional<pid_t> Core::take_standby(int local_rank) {
  const auto found =
      std::ranges::find(standbys_, local_rank, &decltype(standbys_)::value_type::second);
  return found == standbys_.end() ? std::nullopt : std::optional(standbys_.extract(found).key());
}

void Core::on_agent_gone(Time now) {
  if (std::exchange(is_abandoned_, true)) return;
  state_ = State::kKilling;
  standbys_.clear();
  lease_ends_at_ = kNever;
  held_.reset();
  exit_at_ = now + kTimeToDie;
  if (template_ != Template::kNone) on_template_gone("");
}

void Core::on_spawned(int local_rank, pid_t pid) {
  ranks_[pid] = local_rank;
  if (held_) actions_.emplace_back(SignalAll{SIGSTOP});
  report(Started{attempt_, local_rank, pid});
}

void Core::on_not_spawned(int local_rank, int error) {
  held_signals_.erase(local_rank);
  report(NotStarted{attempt_, local_rank, error});
}

void Core::on_template_ready() {
  template_ = Template::kReady;
  for (const int rank : unforked_) actions_.emplace_back(Fork{rank});
}

bool Core::on_forked(pid_t pid) {
  if (!is_forking()) return false;
  on_spawned(unforked_.front(), pid);
  unforked_.pop_front();
  if (const auto early = early_statuses_.extract(pid)) on_child_status(pid, early.mapped());
  if (!is_forking()) early_statuses_.clear();
  if (state_ == State::kStopping && ranks_.contains(pid)) stop_rank(pid);
  return true;
}

void Core::on_template_gone(const std::string& reason) {
  report(TemplateGone{attempt_, reason,
                      std::exchange(template_, Template::kNone) == Template::kReady});
  actions_.emplace_back(DropTemplate{});
  settle_unforked_ranks();
}

// No template will fork these, so they are spawned, unless the attempt is ending anyway.
void Core::settle_unforked_ranks() {
  for (const int rank : std::exchange(unforked_, {})) {
    if (state_ == State::kKeeping) {
      actions_.emplace_back(Spawn{rank});
    } else {
      held_signals_.erase(rank);
      report(Exited{attempt_, rank, W_EXITCODE(0, SIGKILL)});
    }
  }
}

void Core::on_child_status(pid_t pid, int wait_status) {
  if (WIFEXITED(wait_status) || WIFSIGNALED(wait_status)) standbys_.erase(pid);
  const auto rank = ranks_.find(pid);
  if (rank == ranks_.end()) {
    // A forked rank can end before the message with its pid is read.
    if (is_forking()) early_statuses_[pid] = wait_status;
  } else if (held_ && (WIFSTOPPED(wait_status) || WIFCONTINUED(wait_status))) {
    // A scheduler that resumes the job wakes its processes in any order.
    if (WIFCONTINUED(wait_status)) actions_.emplace_back(SignalAll{SIGSTOP});
  } else if (WIFSTOPPED(wait_status) || WIFCONTINUED(wait_status)) {
    report(Paused{attempt_, rank->second, WIFSTOPPED(wait_status) ? WSTOPSIG(wait_status) : 0});
  } else {
    report(Exited{attempt_, rank->second, wait_status});
    held_signals_.erase(rank->second);
    watched_.erase(pid);
    ranks_.erase(rank);
  }
}

void Core::on_signal_taken(pid_t pid, int signal) {
  const auto held = held_signals_.find(ranks_.at(pid));
  held->second.erase(signal);
  if (held->second.empty()) held_signals_.erase(held);
  if (held_signals_.empty()) offer_at_ = mention_at_ = kNever;
}

void Core::offer_held_signals(Time now) {
  for (const auto& [pid, rank] : ranks_) {
    if (!held_signals_.contains(rank)) continue;
    for (const int signal : held_signals_.at(rank)) actions_.emplace_back(OfferSignal{pid, signal});
  }
  if (held_signals_.empty()) {
    offer_at_ = mention_at_ = kNever;
  } else if (now >= mention_at_) {
    mention_at_ = kNever;
    const auto& [rank, signals] = *held_signals_.begin();
    report(SignalHeld{attempt_, rank, *signals.begin()});
  }
  if (!held_signals_.empty())
    offer_at_ = now + (mention_at_ == kNever ? kBetweenLateOffers : kBetweenEarlyOffers);
}

void Core::on_reaped(bool has_children) {
  if (!has_ranks() && !has_children) {
    state_ = State::kKeeping;
    sweep_at_ = look_at_ = kNever;
    watched_.clear();
    stopped_groups_.clear();
    report(Quiet{attempt_});
    if (is_abandoned_) actions_.emplace_back(Exit{});
  } else if (state_ == State::kKilling) {
    // Their children become ours as they die, and their SIGCHLD brings us back for those.
    actions_.emplace_back(KillChildren{});
  } else if (state_ == State::kStopping && !has_ranks()) {
    sweep();
  }
}

void Core::on_tick(Time now) {
  if (now >= exit_at_) {
    exit_at_ = kNever;
    actions_.emplace_back(Exit{});
  }
  watch_lease(now);
  if (now >= offer_at_) offer_held_signals(now);
  if (now >= sweep_at_) {
    sweep_at_ = kNever;
    if (state_ == State::kFollowing && !spares_leftovers_) sweep();
  }
  if (now >= look_at_) look(now);
}

Time Core::deadline() const {
  const Time lease = held_ ? held_->deadline() : needs_lease() ? lease_ends_at_ : kNever;
  return std::min({lease, sweep_at_, look_at_, exit_at_, offer_at_});
}

// Deaths that come of being abandoned are not the ranks' own, and must not be taken for a cause.
void Core::report(Report message) {
  if (!is_abandoned_) actions_.emplace_back(std::move(message));
}

void Core::stop_rank(pid_t pid) {
  actions_.emplace_back(StopGroup{pid, stop_signal_});
  stopped_groups_.insert(pid);
}

// A second signal could interrupt the clean-up that the first one began, so those groups are
// spared.
void Core::sweep() {
  state_ = State::kSweeping;
  actions_.emplace_back(Sweep{attempt_, stopped_groups_});
}

}  // namespace dtrain::launch::keeper
