#include "launcher/process/keeper.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <map>
#include <set>

#include <boost/asio/signal_set.hpp>

#include "launcher/process/channel.h"
#include "launcher/process/keeper_messages.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/spawn.h"
#include "rendezvous/wire.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

// Helpers such as Python's resource tracker end by themselves just after their rank.
constexpr Duration kTimeToFollow = 250ms;
// Only a process stuck in the kernel survives SIGKILL for this long.
constexpr Duration kTimeToDie = 10s;

class Keeper {
 public:
  Keeper(asio::io_context& io, UniqueFd lifeline)
      : io_(io),
        child_signals_(io, SIGCHLD),
        alarm_(io),
        agent_(
            io, std::move(lifeline),
            [this](std::string_view message, std::vector<UniqueFd> descriptors) {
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

  void report(const keeper::Report& message) { agent_.send(wire::encode(message)); }

  void handle(const keeper::Start& start) {
    attempt_ = start.attempt;
    phase_ = Phase::kKeeping;
    try {
      const pid_t pid = spawn(io_, start.command, start.environment, descriptors_);
      ranks_[pid] = start.local_rank;
      report(keeper::Started{attempt_, start.local_rank, pid});
    } catch (const std::system_error& error) {
      report(keeper::NotStarted{attempt_, start.local_rank, error.code().value()});
    }
  }

  void handle(const keeper::Stop& stop) {
    attempt_ = stop.attempt;
    phase_ = ranks_.empty() ? Phase::kFollowing : Phase::kStopping;
    if (ranks_.empty()) {
      alarm_.set_in(kTimeToFollow, [this] {
        if (phase_ == Phase::kFollowing) sweep();
      });
    }
    signalled_groups_.clear();
    for (const auto& [pid, local_rank] : ranks_) {
      ask_to_end(-pid, stop.signal);
      signalled_groups_.insert(pid);
    }
  }

  void handle(const keeper::Kill& kill) {
    attempt_ = kill.attempt;
    phase_ = Phase::kKilling;
  }

  void abandon() {
    abandoned_ = true;
    phase_ = Phase::kKilling;
    alarm_.set_in(kTimeToDie, [this] { io_.stop(); });
    advance();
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

  /// Returns whether any child is left.
  bool reap() {
    int status = 0;
    pid_t pid = 0;
    while ((pid = ::waitpid(-1, &status, WNOHANG | __WALL)) > 0) {
      if (const auto rank = ranks_.extract(pid))
        report(keeper::Exited{attempt_, rank.mapped(), status});
    }
    return pid == 0;
  }

  void advance() {
    const bool has_children = reap();
    if (phase_ == Phase::kKeeping) return;
    if (!has_children) {
      phase_ = Phase::kKeeping;
      report(keeper::Quiet{attempt_});
      if (abandoned_) io_.stop();
    } else if (phase_ == Phase::kKilling) {
      // Their children become ours as they die, and their SIGCHLD brings us back for those.
      for (const pid_t child : children_of(::getpid())) kill_child(child);
    } else if (phase_ == Phase::kStopping && ranks_.empty()) {
      sweep();
    }
  }

  void sweep() {
    phase_ = Phase::kSweeping;
    keeper::Leftovers leftovers{attempt_};
    for (const pid_t pid : with_descendants(children_of(::getpid()))) {
      const auto status = status_of(pid);
      // A second signal could interrupt the clean-up that the first one began.
      if (!status || status->state == 'Z' || signalled_groups_.contains(status->group)) continue;
      ask_to_end(pid, SIGTERM);
      leftovers.names.push_back(status->name);
    }
    if (!leftovers.names.empty()) report(leftovers);
  }

  asio::io_context& io_;
  asio::signal_set child_signals_;
  Alarm alarm_;
  Channel agent_;
  std::vector<UniqueFd> descriptors_;  // of the request in hand
  std::map<pid_t, int> ranks_;
  std::set<pid_t> signalled_groups_;
  Phase phase_ = Phase::kKeeping;
  int attempt_ = 0;
  bool abandoned_ = false;
};

}  // namespace

void run_keeper(UniqueFd lifeline) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  asio::io_context io(1);
  const Keeper keeper(io, std::move(lifeline));
  io.run();
}

}  // namespace dtrain::launch
