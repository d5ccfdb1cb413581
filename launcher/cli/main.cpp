#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <map>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/plan/resolve.h"

namespace dtrain::launch {
namespace {

constexpr std::string_view kUsage = R"(dtrain: launch, supervise and train distributed PyTorch jobs.

Usage: dtrain COMMAND [arguments]

  launch   Train from a config, or run a script or program on several ranks
  store    Run the rendezvous store alone

Try `dtrain launch --nproc-per-node 2 configs/smoke.yaml`, or `dtrain COMMAND --help`.
)";

int print(int fd, std::string_view text, int status) {
  std::ignore = write_all(fd, text);
  return status;
}

int complain(const std::exception& error, int status) {
  return print(STDERR_FILENO, strf("dtrain: {}\n", error.what()), status);
}

void settle_inherited_state() {
  // A closed stdout must be an error to report, and a closed descriptor's number must not be
  // taken by one of our sockets.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDONLY);
  }
}

int dispatch(const std::vector<std::string>& arguments) {
  const std::map<std::string, int (*)(const std::vector<std::string>&)> commands{
      {"launch", launch_command}, {"agent", agent_entry_command}, {"store", store_command}};
  if (arguments.empty()) return print(STDERR_FILENO, kUsage, kExitBadInput);
  const std::string& name = arguments[0];
  if (name == "--help" || name == "-h" || name == "help")
    return print(STDOUT_FILENO, kUsage, EXIT_SUCCESS);
  if (name == "--version") return print(STDOUT_FILENO, "dtrain " DTRAIN_VERSION "\n", EXIT_SUCCESS);
  if (const auto command = commands.find(name); command != commands.end()) {
    return command->second({arguments.begin() + 1, arguments.end()});
  }
  std::vector<std::string> names;
  names.reserve(commands.size());
  for (const auto& command : commands) names.push_back(command.first);
  const bool is_target_or_flag = name.find_first_of("-./") != std::string::npos;
  throw InputError(strf("unknown command {}; did you mean 'dtrain {}'? (see dtrain --help)",
                        in_quotes(name),
                        is_target_or_flag ? "launch " + printable(name) : nearest(name, names)));
}

}  // namespace
}  // namespace dtrain::launch

int main(int argc, char** argv) {
  using namespace dtrain;
  using namespace dtrain::launch;
  settle_inherited_state();
  try {
    return dispatch({argv + 1, argv + argc});
  } catch (const InputError& error) {
    return complain(error, kExitBadInput);
  } catch (const NotFoundError& error) {
    return complain(error, kExitNotFound);
  } catch (const std::exception& error) {
    return complain(error, EXIT_FAILURE);
  }
}
