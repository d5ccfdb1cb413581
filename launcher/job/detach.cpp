#include "launcher/job/detach.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "launcher/job/run_claim.h"
#include "launcher/job/run_job.h"
#include "launcher/process/process_tree.h"
#include "runtime/ipc/sockets.h"

namespace dtrain::launch {
namespace {

// The job itself claims it again. This only finds out, while the user is still there, that it can.
RunDirectory settle_directory(Job& job) {
  LaunchOptions& options = job.request.options;
  if (options.run_dir.empty()) {
    options.run_dir = RunDirectory::claim_default(job.request.run_name()).root();
  } else if (job.rendezvous().nodes.max > 1 && !options.has_hosts()) {
    fs::create_directories(options.run_dir);  // it may be the coordinator's
    return RunDirectory(options.run_dir);
  } else if (options.resume) {
    claim_run(job);
  } else {
    RunDirectory::claim(options.run_dir);
  }
  job.has_claimed_directory = true;
  return RunDirectory(options.run_dir);
}

}  // namespace

int run_detached(Job job) {
  const RunDirectory run = settle_directory(job);
  const bool had_log = is_present(run.console());
  const UniqueFd log = open_file(run.console(), O_WRONLY | O_CREAT | O_APPEND);
  // It stands for the user's terminal, where nothing is masked.
  ::fchmod(log.get(), S_IRUSR | S_IWUSR);
  const auto earlier_bytes = static_cast<std::size_t>(::lseek(log.get(), 0, SEEK_END));
  auto [waiting, telling] = make_socket_pair();
  const pid_t launcher = ::fork();
  if (launcher < 0) throw_errno("cannot fork");
  if (launcher == 0) {
    ::setsid();
    waiting.reset();
    ::dup2(open_file("/dev/null", O_RDONLY).get(), STDIN_FILENO);
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(log.get(), stream);
    job.on_under_way = [&socket = telling] {
      if (socket) std::ignore = write_all(socket.get(), "!");
      socket.reset();
    };
    return run_job(std::move(job)).exit_code;
  }

  telling.reset();
  if (char word = 0; ::read(waiting.get(), &word, 1) == 1) {
    const std::string shown = shown_path(run.root());
    std::ignore = write_all(
        STDERR_FILENO,
        strf("dtrain: running in the background; see dtrain status {}\n", shell_quote(shown)));
    return write_all(STDOUT_FILENO, shown + '\n') ? EXIT_FAILURE : EXIT_SUCCESS;
  }
  int status = 0;
  ::waitpid(launcher, &status, 0);
  std::ignore = write_all(STDERR_FILENO, read_file(run.console()).substr(earlier_bytes));
  // The job never got under way, and the user has seen why, so the run is left as it was.
  if (std::error_code ignored; job.options().resume && status != 0) {
    fs::resize_file(run.console(), earlier_bytes, ignored);
    if (!had_log) fs::remove(run.console(), ignored);
  }
  return shell_status(status);
}

}  // namespace dtrain::launch
