#include "launcher/process/spawn.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include <boost/process/v2/posix/vfork_launcher.hpp>
#include <boost/process/v2/process.hpp>

#include "dtrain/cpus.h"
#include "launcher/plan/machine.h"

namespace dtrain::launch {
namespace {

namespace process = boost::process::v2;
using boost::system::error_code;

std::vector<const char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(text.c_str());
  pointers.push_back(nullptr);
  return pointers;
}

/// A Boost.Process initializer. on_exec_setup runs between vfork and exec, and must not allocate.
struct ChildSetup {
  const char* const* variables;
  std::vector<int> cpus;
  std::vector<UniqueFd> descriptors;  // all numbered above their targets, so no dup2 hits a source
  pid_t parent = ::getpid();

  error_code on_setup(process::posix::default_launcher& launcher, const fs::path& /*program*/,
                      const char* const* /*argv*/) const {
    launcher.env = variables;
    for (int fd = STDERR_FILENO + 1; fd < std::ssize(descriptors); ++fd)
      launcher.fd_whitelist.push_back(fd);
    return {};
  }

  error_code on_exec_setup(process::posix::default_launcher& /*launcher*/,
                           const fs::path& /*program*/, const char* const* /*argv*/) const {
    ::setsid();
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) return {ESRCH, boost::system::system_category()};
    for (int signal = 1; signal < NSIG; ++signal) {
      if (signal != SIGHUP) std::signal(signal, SIG_DFL);  // under nohup, that one stays ignored
    }
    if (!cpus.empty()) bind_to_cpus(cpus);
    sigset_t none;
    ::sigemptyset(&none);
    ::sigprocmask(SIG_SETMASK, &none, nullptr);
    int target = 0;
    for (const UniqueFd& source : descriptors) {
      if (::dup2(source.get(), target++) < 0) return {errno, boost::system::system_category()};
    }
    restore_descriptor_limit();
    return {};
  }
};

}  // namespace

pid_t spawn(asio::io_context& io, const SpawnRequest& request) {
  const auto& [command, environment, descriptors, cpus] = request;
  const fs::path program = find_program(command.at(0), environment);
  if (program.empty()) throw std::system_error(ENOENT, std::generic_category());

  std::vector<std::string> assignments;
  for (const auto& [name, value] : environment)
    assignments.emplace_back(name).append("=").append(value);
  const std::vector<const char*> variables = pointers_to(assignments);
  std::vector<const char*> arguments = pointers_to(command);

  ChildSetup setup{variables.data(), cpus};
  for (const UniqueFd& source : descriptors) {
    setup.descriptors.emplace_back(
        ::fcntl(source.get(), F_DUPFD_CLOEXEC, static_cast<int>(descriptors.size())));
    if (!setup.descriptors.back()) throw_errno("cannot duplicate a descriptor");
  }

  error_code error;
  errno = 0;  // on failure the launcher reaps in a loop that a stale EINTR would keep going
  auto child = process::posix::vfork_launcher()(io, error, program, arguments.data(), setup);
  if (error) throw std::system_error(error.value(), std::generic_category());
  const pid_t pid = child.id();
  child.detach();
  return pid;
}

}  // namespace dtrain::launch
