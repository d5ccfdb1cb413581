#include "launcher/process/side_process.h"

#include <fcntl.h>

#include "dtrain/text.h"
#include "launcher/plan/programs.h"
#include "launcher/plan/tracking.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/python_support.h"
#include "launcher/process/spawn.h"

namespace dtrain::launch {

SideProcess::SideProcess(asio::io_context& io, const std::vector<std::string>& command,
                         const Environment& environment, const std::vector<int>& numbers,
                         Receiver receiver, std::function<void()> on_gone) {
  auto [ours, theirs] = make_socket_pair();
  std::vector<UniqueFd> descriptors;
  for (int number = 0; number <= std::max(STDERR_FILENO, std::ranges::max(numbers)); ++number) {
    const bool is_socket = std::ranges::count(numbers, number) > 0;
    descriptors.push_back(is_socket ? duplicate(theirs.get()) : open_file("/dev/null", O_RDWR));
  }
  socket_.emplace(io, std::move(ours), std::move(receiver), std::move(on_gone));
  try {
    pid_ =
        spawn({command, environment, descriptors, {}, {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2}});
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "cannot start " + in_quotes(command[0]));
  }
}

bool SideProcess::end() {
  const pid_t pid = std::exchange(pid_, 0);
  if (pid == 0 || !is_unreaped_child(pid)) return false;
  // While it is stopped it reaps nothing, so the numbers below it stay those of its own processes.
  ::kill(pid, SIGSTOP);
  for (const pid_t process : with_descendants({pid})) ::kill(process, SIGKILL);
  return end_child(pid) == 0;
}

// The archive takes the place of the working directory, where a folder may have an SDK's name.
std::vector<std::string> python_command(const Machine& machine, const Environment& environment,
                                        const std::string& module,
                                        std::vector<std::string> arguments) {
  const std::string chosen = value_of(environment, kTrackerPythonVariable);
  const std::string code = strf(
      "import sys; sys.path[:] = ['{}', *filter(None, sys.path)]; from _dtrain.{} import main; "
      "main()",
      python_archive(), module);
  arguments.insert(arguments.begin(),
                   {chosen.empty() ? find_python(machine).native() : chosen, "-c", code});
  return arguments;
}

}  // namespace dtrain::launch
