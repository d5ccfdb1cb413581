#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/plan/resolve.h"
#include "launcher/process/spawn.h"

namespace dtrain::launch {
namespace {

std::string overview() {
  std::string text =
      "dtrain: launch, supervise and train distributed PyTorch jobs.\n\nUsage: dtrain COMMAND "
      "[arguments]\n\n";
  for (const auto describe : subcommands()) {
    const Subcommand command = describe();
    text += strf("  {:<13}{}\n", command.name, command.summary);
  }
  return text + R"(
Examples:
  dtrain launch --nproc-per-node 2 configs/smoke.yaml
  dtrain launch --nproc-per-node 8 train.py --lr 0.1
  dtrain report runs/*

`dtrain COMMAND --help` says more, and `dtrain --version` which this is.
)";
}

int complain(std::string_view text, int status) {
  std::ignore = write_all(STDERR_FILENO, text);
  return status;
}

int complain(const std::exception& error, int status) {
  return complain(strf("dtrain: {}\n", error.what()), status);
}

void settle_inherited_state() {
  // A closed stdout must be an error to report, and a closed descriptor's number must not be
  // taken by one of our sockets.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  // These are meant for the ranks, and may come before the launcher is ready to pass them on.
  for (const int signal : {SIGUSR1, SIGUSR2}) std::signal(signal, SIG_IGN);
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDONLY);
  }
}

int dispatch(const std::vector<std::string>& arguments) {
  if (arguments.empty()) return complain(overview(), kExitBadInput);
  const std::string& name = arguments[0];
  const std::vector<std::string> rest(arguments.begin() + 1, arguments.end());
  if (name == "--help" || name == "-h" || name == "help") return print(overview());
  if (name == "--version") return print("dtrain " DTRAIN_VERSION "\n");
  if (name == "agent") return run_agent();
  if (name == "doctors-rank") return run_doctors_rank();
  if (name == "tracker") return run_tracker(rest);
  std::vector<std::string> names;
  for (const auto describe : subcommands()) {
    const Subcommand command = describe();
    if (command.name == name) return command.run(rest);
    names.push_back(command.name);
  }
  const bool is_target_or_flag = name.find_first_of("-./") != std::string::npos;
  throw InputError(strf("unknown command {}; did you mean 'dtrain {}'? (see dtrain --help)",
                        in_quotes(name),
                        is_target_or_flag ? "launch " + printable(name) : nearest(name, names)));
}

}  // namespace

std::span<Subcommand (*const)()> subcommands() {
  static constexpr std::array kAll{
      launch_command,   verify_command,  replay_command, checkpoints_command, export_command,
      evaluate_command, predict_command, list_command,   status_command,      logs_command,
      stacks_command,   profile_command, stop_command,   report_command,      track_command,
      doctor_command,   store_command,   schema_command, completion_command};
  return kAll;
}

int print(std::string_view text) {
  return write_all(STDOUT_FILENO, text) ? EXIT_FAILURE : EXIT_SUCCESS;
}

void warn(std::string_view message) { complain(strf("dtrain: {}\n", message), EXIT_SUCCESS); }

}  // namespace dtrain::launch

int main(int argc, char** argv) {
  using namespace dtrain;
  using namespace dtrain::launch;
  settle_inherited_state();
  try {
    if (::getpid() == 1) leave_an_init_process();
    return dispatch({argv + 1, argv + argc});
  } catch (const InputError& error) {
    return complain(error, kExitBadInput);
  } catch (const NotFoundError& error) {
    return complain(error, kExitNotFound);
  } catch (const std::exception& error) {
    return complain(error, EXIT_FAILURE);
  }
}
