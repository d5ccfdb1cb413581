#include "launcher/process/spawn.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

// Version 1 is all in headers, so it is compiled into the launcher. Version 2 needs a library that
// conda-forge builds only as a shared one, which would load 35 MB of ICU into every launch.
#include <sys/syscall.h>
#include <sys/wait.h>

#include <boost/process/v1/child.hpp>
#include <boost/process/v1/error.hpp>
#include <boost/process/v1/extend.hpp>
#include <boost/process/v1/posix.hpp>

#include "dtrain/cpus.h"
#include "launcher/plan/machine.h"
#include "launcher/process/process_tree.h"

namespace dtrain::launch {
namespace {

namespace process = boost::process::v1;

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

/// A Boost.Process extension. on_exec_setup runs between vfork and exec, and must not allocate.
struct ChildSetup : process::extend::handler {
  fs::path program;
  std::vector<char*> arguments;
  std::vector<char*> variables;
  std::vector<int> cpus;
  std::vector<int> ignored_signals;
  std::vector<UniqueFd> descriptors;  // all numbered above their targets, so no dup2 hits a source
  pid_t parent = ::getpid();

  template <class Executor>
  void on_setup(Executor& executor) {
    executor.exe = program.c_str();
    executor.cmd_line = arguments.data();
    executor.env = variables.data();
  }

  template <class Executor>
  void on_exec_setup(Executor& /*executor*/) const {
    ::setsid();
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(EXIT_FAILURE);
    for (int signal = 1; signal < NSIG; ++signal) {
      if (signal != SIGHUP) std::signal(signal, SIG_DFL);  // under nohup, that one stays ignored
    }
    for (const int signal : ignored_signals) std::signal(signal, SIG_IGN);
    if (!cpus.empty()) bind_to_cpus(cpus);
    sigset_t none;
    ::sigemptyset(&none);
    ::sigprocmask(SIG_SETMASK, &none, nullptr);
    int target = 0;
    for (const UniqueFd& source : descriptors) {
      if (::dup2(source.get(), target++) < 0) ::_exit(EXIT_FAILURE);
    }
    close_descriptors(target, std::numeric_limits<int>::max());
    restore_descriptor_limit();
  }

  // Boost.Process reaps a child that could not start only if it has already ended.
  template <class Executor>
  void on_error(Executor& executor, const std::error_code& /*error*/) const {
    if (executor.pid > 0) ::waitpid(executor.pid, nullptr, 0);
  }
};

}  // namespace

void close_descriptors(int first, int last) {
  if (first > last || ::syscall(SYS_close_range, first, last, 0) == 0) return;
  // Linux before 5.9 lacks that call. Descriptors are handed out lowest first, so a huge limit need
  // not be walked.
  const long limit = std::min(::sysconf(_SC_OPEN_MAX), 65536L);
  for (int fd = first; fd <= last && fd < limit; ++fd) ::close(fd);
}

void leave_an_init_process() {
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::sigprocmask(SIG_SETMASK, &all, &before);
  const pid_t child = ::fork();
  if (child < 0) throw_errno("cannot fork");
  if (child == 0) {
    ::sigprocmask(SIG_SETMASK, &before, nullptr);
    return;
  }
  ::prctl(PR_SET_NAME, "dtrain-init");
  while (true) {
    siginfo_t sent{};
    const int signal = ::sigwaitinfo(&all, &sent);
    // A terminal signals the child itself, except that only its session's leader hears it hang up.
    if (signal > 0 && signal != SIGCHLD && (sent.si_code != SI_KERNEL || signal == SIGHUP))
      ::kill(child, signal);
    int status = 0;
    for (pid_t ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended == child) ::_exit(shell_status(status));
    }
  }
}

pid_t spawn(const SpawnRequest& request) {
  std::vector<std::string> assignments;
  for (const auto& [name, value] : request.environment)
    assignments.emplace_back(name).append("=").append(value);

  ChildSetup setup{.program = find_program(request.command.at(0), request.environment),
                   .arguments = pointers_to(request.command),
                   .variables = pointers_to(assignments),
                   .cpus = request.cpus,
                   .ignored_signals = request.ignored_signals};
  if (setup.program.empty()) throw std::system_error(ENOENT, std::generic_category());
  for (const UniqueFd& source : request.descriptors) {
    setup.descriptors.emplace_back(
        ::fcntl(source.get(), F_DUPFD_CLOEXEC, static_cast<int>(request.descriptors.size())));
    if (!setup.descriptors.back()) throw_errno("cannot duplicate a descriptor");
  }

  std::error_code error;
  process::child child(setup, process::posix::use_vfork, error);
  if (error) throw std::system_error(error.value(), std::generic_category());
  child.detach();
  return child.id();
}

}  // namespace dtrain::launch
