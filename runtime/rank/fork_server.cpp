#include "runtime/rank/fork_server.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "dtrain/cpus.h"
#include "dtrain/text.h"
#include "runtime/ipc/inbox.h"
#include "runtime/ipc/sockets.h"
#include "runtime/ipc/wire.h"
#include "runtime/rank/fork_protocol.h"

namespace dtrain::forking {
namespace {

int own_socket() {
  const char* const number = std::getenv(kSocketVariable);
  return static_cast<int>(to_integer(number == nullptr ? "" : number).value_or(-1));
}

void reply(const Reply& message) {
  if (write_all(own_socket(), wire::frame(wire::encode(message)))) ::_exit(EXIT_FAILURE);
}

[[noreturn]] void refuse(const std::string& reason) {
  reply(Refused{reason});
  ::_exit(EXIT_SUCCESS);
}

void wait_for(pid_t child) {
  if (child > 0) TEMP_FAILURE_RETRY(::waitpid(child, nullptr, 0));
}

void check_forking_is_safe() {
  // Some libraries, such as OpenBLAS, end their threads at a fork and start them again on demand.
  const pid_t trial = ::fork();
  if (trial == 0) ::_exit(EXIT_SUCCESS);
  wait_for(trial);

  std::error_code ignored;
  const auto threads = std::distance(fs::directory_iterator("/proc/self/task", ignored), {});
  if (threads > 1) refuse(strf("it already runs {} threads, which a fork would lose", threads));
  for (const auto& entry : fs::directory_iterator("/proc/self/fd", ignored)) {
    if (fs::read_symlink(entry, ignored) == "/dev/nvidia-uvm")
      refuse("it has already initialised CUDA");
  }
}

void become_rank(const Request& request, const std::vector<UniqueFd>& descriptors, pid_t keeper) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != keeper) ::_exit(EXIT_FAILURE);
  ::close(own_socket());
  ::unsetenv(kSocketVariable);
  int target = 0;
  for (const UniqueFd& source : descriptors) ::dup2(source.get(), target++);
  for (const auto& [name, value] : request.variables) ::setenv(name.c_str(), value.c_str(), 1);
  if (!request.cpus.empty()) bind_to_cpus(request.cpus);
}

/// Returns whether this is the new rank.
bool fork_rank(const Request& request, const std::vector<UniqueFd>& descriptors) {
  const pid_t keeper = ::getppid();
  auto [ours, ranks] = make_socket_pair();
  const pid_t middle = ::fork();
  if (middle == 0) {
    if (::fork() != 0) ::_exit(EXIT_SUCCESS);
    ours.reset();
    ::setsid();
    send_all(ranks.get(), wire::frame(wire::encode(Forked{::getpid()})));
    if (!Inbox().await_frame(ranks.get())) ::_exit(EXIT_FAILURE);
    become_rank(request, descriptors, keeper);
    return true;
  }
  ranks.reset();
  wait_for(middle);
  const auto announcement = Inbox().await_frame(ours.get());
  if (!announcement) refuse("the system would not fork it");
  reply(wire::decode<Forked>(announcement->bytes));
  send_all(ours.get(), wire::frame(""));
  return false;
}

}  // namespace

bool is_template() { return std::getenv(kSocketVariable) != nullptr; }

void serve() {
  if (!is_template()) return;
  std::fflush(nullptr);  // or every rank would write the buffered output again
  check_forking_is_safe();
  reply(Ready{});
  for (Inbox inbox; const auto request = inbox.await_frame(own_socket());) {
    if (fork_rank(wire::decode<Request>(request->bytes), request->descriptors)) return;
  }
  ::_exit(EXIT_SUCCESS);
}

}  // namespace dtrain::forking
