#include "launcher/process/keeper.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <map>
#include <set>

#include <boost/asio/signal_set.hpp>

#include "launcher/process/fork_template.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/spawn.h"
#include "runtime/leftovers.h"
#include "runtime/wire.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

// Helpers such as Python's resource tracker end by themselves just after their rank.
constexpr Duration kTimeToFollow = 250ms;
// Only a process stuck in the kernel survives SIGKILL for this long.
constexpr Duration kTimeToDie = 10s;

class Keeper {
 public:
  Keeper(asio::io_context& io, UniqueFd lifeline, std::optional<TemplateProcess> copy)
      : io_(io),
        copy_(std::move(copy)),
        child_signals_(io, SIGCHLD),
        alarm_(io),
        deadline_alarm_(io),
        agent_(
            io, std::move(lifeline),
            [this](std::string_view message, std::vector<UniqueFd> descriptors) {
              if (abandoned_) return;
              descriptors_ = std::move(descriptors);
              std::visit([this](const auto& request) { handle(request); },
                         wire::decode<keeper::Request>(message));
              descriptors_.clear();
              advance();
            },
            [this] { abandon(); }) {
    await_children();
  }

 private:
  enum class Phase {
    kKeeping,    // nothing to do but report
    kStopping,   // the ranks have been asked to end
    kFollowing,  // they have ended, and their helpers get a moment to do so too
    kSweeping,   // what was left has been asked to end
    kKilling,
  };

  // Deaths that come of being abandoned are not the ranks' own, and must not be taken for a cause.
  void report(const keeper::Report& message) {
    if (!abandoned_) agent_.send(wire::encode(message));
  }

  void handle(const keeper::StartTemplate& start) {
    const auto on_forked = [this](const keeper::Start& rank, pid_t pid) {
      adopt(rank.local_rank, pid);
      advance();
    };
    const auto on_gone = [this](const std::string& reason) {
      drop_template(reason);
      advance();
    };
    try {
      auto copy = std::exchange(copy_, std::nullopt);
      template_.emplace(
          io_, copy ? std::move(*copy) : spawn_template(io_, start, std::move(descriptors_)),
          ForkTemplate::Callbacks{on_forked, on_gone});
    } catch (const std::system_error& error) {
      report(keeper::TemplateGone{attempt_, "it cannot start: " + error.code().message()});
    }
  }

  void handle(const keeper::Start& start) {
    attempt_ = start.attempt;
    phase_ = Phase::kKeeping;
    PendingRank rank{start, std::move(descriptors_)};
    if (template_) {
      template_->fork(std::move(rank));
    } else {
      spawn_rank(rank);
    }
  }

  void handle(const keeper::Signal& signal) {
    for (const auto& [pid, local_rank] : ranks_) {
      if (signal.local_rank.value_or(local_rank) == local_rank) ::kill(pid, signal.signal);
    }
  }

  void handle(const keeper::Stop& stop) {
    attempt_ = stop.attempt;
    stop_signal_ = stop.signal;
    phase_ = Phase::kStopping;
    if (template_ && !template_->is_ready()) settle(template_->take_pending());
    signalled_groups_.clear();
    for (const auto& rank : ranks_) stop_rank(rank.first);
    if (has_ranks()) return;
    phase_ = Phase::kFollowing;
    alarm_.set_in(kTimeToFollow, [this] {
      if (phase_ == Phase::kFollowing) sweep();
    });
  }

  void handle(const keeper::Kill& kill) {
    attempt_ = kill.attempt;
    phase_ = Phase::kKilling;
    if (is_forking()) drop_template("the template process did not answer");
    if (template_) settle(template_->take_pending());
  }

  void handle(const keeper::Deadline& deadline) {
    deadline_alarm_.set(Time(std::chrono::nanoseconds(deadline.steady_nanoseconds)),
                        [this] { abandon(); });
  }

  void abandon() {
    abandoned_ = true;
    phase_ = Phase::kKilling;
    template_.reset();
    alarm_.set_in(kTimeToDie, [this] { io_.stop(); });
    advance();
  }

  void spawn_rank(const PendingRank& rank) {
    const keeper::Start& start = rank.start;
    try {
      adopt(start.local_rank,
            spawn(io_, {start.command, start.environment, rank.descriptors, start.fork.cpus}));
    } catch (const std::system_error& error) {
      report(keeper::NotStarted{attempt_, start.local_rank, error.code().value()});
    }
  }

  /// Deals with ranks that no template will fork.
  void settle(const std::deque<PendingRank>& ranks) {
    for (const PendingRank& rank : ranks) {
      if (phase_ == Phase::kKeeping) {
        spawn_rank(rank);
      } else {
        report(keeper::Exited{attempt_, rank.start.local_rank, W_EXITCODE(0, SIGKILL)});
      }
    }
  }

  void drop_template(const std::string& reason) {
    report(keeper::TemplateGone{attempt_, reason, template_->is_ready()});
    const std::deque<PendingRank> pending = template_->take_pending();
    if (is_unreaped_child(template_->pid())) kill_child(template_->pid());
    template_.reset();
    settle(pending);
  }

  void adopt(int local_rank, pid_t pid) {
    ranks_[pid] = local_rank;
    report(keeper::Started{attempt_, local_rank, pid});
    if (const auto early = early_statuses_.extract(pid)) note_status(pid, early.mapped());
    if (!is_forking()) early_statuses_.clear();
    if (phase_ == Phase::kStopping && ranks_.contains(pid)) stop_rank(pid);
  }

  bool is_forking() const { return template_ && template_->is_forking(); }
  bool has_ranks() const { return !ranks_.empty() || is_forking(); }

  void stop_rank(pid_t pid) {
    ask_to_end(-pid, stop_signal_);
    signalled_groups_.insert(pid);
  }

  // A stopped process acts on a signal only once it runs again.
  static void ask_to_end(pid_t target, int signal) {
    ::kill(target, signal);
    ::kill(target, SIGCONT);
  }

  void await_children() {
    child_signals_.async_wait([this](const boost::system::error_code&, int) {
      advance();
      await_children();
    });
  }

  void note_status(pid_t pid, int status) {
    const auto rank = ranks_.find(pid);
    if (rank == ranks_.end()) {
      // A forked rank can end before the message with its pid is read.
      if (is_forking()) early_statuses_[pid] = status;
    } else if (WIFSTOPPED(status) || WIFCONTINUED(status)) {
      report(keeper::Paused{attempt_, rank->second, WIFSTOPPED(status) ? WSTOPSIG(status) : 0});
    } else {
      report(keeper::Exited{attempt_, rank->second, status});
      ranks_.erase(rank);
    }
  }

  /// Returns whether any child is left.
  bool reap() {
    int status = 0;
    pid_t pid = 0;
    while ((pid = ::waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED | __WALL)) > 0) {
      if (WIFEXITED(status) || WIFSIGNALED(status)) remove_openmp_registration(pid);
      note_status(pid, status);
    }
    return pid == 0;
  }

  std::vector<pid_t> children_of_the_attempt() const {
    std::vector<pid_t> children = children_of(::getpid());
    if (template_) std::erase(children, template_->pid());
    return children;
  }

  void advance() {
    const bool has_children = reap();
    if (phase_ == Phase::kKeeping) return;
    if (!has_ranks() && (!has_children || (template_ && children_of_the_attempt().empty()))) {
      phase_ = Phase::kKeeping;
      report(keeper::Quiet{attempt_});
      if (abandoned_) io_.stop();
    } else if (phase_ == Phase::kKilling) {
      // Their children become ours as they die, and their SIGCHLD brings us back for those.
      for (const pid_t child : children_of_the_attempt()) kill_child(child);
    } else if (phase_ == Phase::kStopping && !has_ranks()) {
      sweep();
    }
  }

  void sweep() {
    phase_ = Phase::kSweeping;
    keeper::Leftovers leftovers{attempt_};
    for (const pid_t pid : with_descendants(children_of_the_attempt())) {
      const auto status = status_of(pid);
      // A second signal could interrupt the clean-up that the first one began.
      if (!status || status->state == 'Z' || signalled_groups_.contains(status->group)) continue;
      ask_to_end(pid, SIGTERM);
      leftovers.names.push_back(status->name);
    }
    if (!leftovers.names.empty()) report(leftovers);
  }

  asio::io_context& io_;
  std::optional<TemplateProcess> copy_;
  asio::signal_set child_signals_;
  Alarm alarm_;
  Alarm deadline_alarm_;
  MessageSocket agent_;
  std::vector<UniqueFd> descriptors_;  // of the request in hand
  std::optional<ForkTemplate> template_;
  std::map<pid_t, int> ranks_;
  std::map<pid_t, int> early_statuses_;
  std::set<pid_t> signalled_groups_;
  Phase phase_ = Phase::kKeeping;
  int stop_signal_ = 0;
  int attempt_ = 0;
  bool abandoned_ = false;
};

}  // namespace

void run_keeper(UniqueFd lifeline, std::optional<TemplateProcess> copy) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  raise_descriptor_limit();
  asio::io_context io(1);
  const Keeper keeper(io, std::move(lifeline), std::move(copy));
  io.run();
}

}  // namespace dtrain::launch
