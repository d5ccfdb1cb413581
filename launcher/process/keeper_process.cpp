#include "launcher/process/keeper_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "launcher/clock.h"
#include "launcher/process/keeper.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/spawn.h"
#include "runtime/ipc/sockets.h"
#include "runtime/rank/fork_protocol.h"
#include "runtime/rank/fork_server.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

// Signals that are meant for the launcher, by process group or by name, must leave the keeper be.
void detach_from_launcher(std::vector<int> kept) {
  ::prctl(PR_SET_NAME, "dtrain-keeper");
  sigset_t blocked;
  ::sigfillset(&blocked);
  ::sigdelset(&blocked, SIGCHLD);
  ::sigprocmask(SIG_SETMASK, &blocked, nullptr);

  std::ranges::sort(kept);
  int next = 0;
  for (const int fd : kept) close_descriptors(std::exchange(next, fd + 1), fd - 1);
  close_descriptors(next, std::numeric_limits<int>::max());
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) ::open("/dev/null", O_RDWR);
}

// Before the keeper closes its descriptors, so that the ranks have the program's open files.
TemplateProcess fork_template(const std::function<void()>& rank_main, UniqueFd& lifeline) {
  auto [ours, theirs] = make_socket_pair();
  const pid_t pid = ::fork();
  if (pid < 0) throw_errno("cannot fork");
  if (pid > 0) return {pid, std::move(ours)};
  ::setsid();
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  lifeline.reset();
  ours.reset();
  ::setenv(forking::kSocketVariable, std::to_string(theirs.release()).c_str(), 1);
  forking::serve();
  rank_main();
  ::_exit(EXIT_FAILURE);
}

bool wait_for_hang_up(int socket, Duration limit) {
  const Time deadline = Clock::now() + limit;
  for (pollfd end{.fd = socket, .events = POLLRDHUP}; Clock::now() < deadline;) {
    if (::poll(&end, 1, 100) > 0) return true;
  }
  return false;
}

// The keeper was killed. Its ranks died with it, and if this process is a subreaper too, what they
// had started is now ours. Children in our own session were here before the job.
void kill_inherited_orphans() {
  int is_subreaper = 0;
  ::prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper);
  const Time deadline = Clock::now() + 5s;
  for (bool found = is_subreaper != 0; found && Clock::now() < deadline;) {
    found = false;
    for (const pid_t child : children_of(::getpid())) {
      if (::getsid(child) == ::getsid(0)) continue;
      found = true;
      kill_child(child);
      ::waitpid(child, nullptr, WNOHANG);
    }
    std::this_thread::yield();
  }
}

// Whoever hears that the keeper is gone may kill this process at once, as a coordinator does to an
// agent. So the keeper's end of the lifeline is held open here until nothing is left to kill.
std::thread start_reaper(pid_t keeper, UniqueFd keepers_end) {
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread reaper([keeper, held = std::move(keepers_end)]() mutable {
    int status = 0;
    ::waitpid(keeper, &status, 0);
    if (status != 0) kill_inherited_orphans();
    held.reset();
  });
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return reaper;
}

}  // namespace

KeeperProcess::KeeperProcess(const std::function<void()>& rank_main) {
  auto [ours, theirs] = make_socket_pair();
  const pid_t pid = ::fork();
  if (pid < 0) throw_errno("cannot start the keeper process");
  if (pid == 0) {
    try {
      ::setsid();
      ours.reset();
      std::optional<TemplateProcess> copy;
      if (rank_main) copy = fork_template(rank_main, theirs);
      detach_from_launcher(copy ? std::vector{theirs.get(), copy->socket.get()}
                                : std::vector{theirs.get()});
      run_keeper(std::move(theirs), std::move(copy));
    } catch (...) {
      ::_exit(EXIT_FAILURE);
    }
    ::_exit(EXIT_SUCCESS);
  }
  lifeline_ = std::move(ours);
  reaper_ = start_reaper(pid, std::move(theirs));
}

KeeperProcess::~KeeperProcess() {
  ::shutdown(lifeline_.get(), SHUT_WR);
  wait_for_hang_up(lifeline_.get(), 15s) ? reaper_.join() : reaper_.detach();
}

UniqueFd KeeperProcess::connect() const { return duplicate(lifeline_.get()); }

}  // namespace dtrain::launch
