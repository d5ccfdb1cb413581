#include "launcher/process/shell_command.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <array>

#include "dtrain/signals.h"
#include "dtrain/text.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/spawn.h"

namespace dtrain::launch {
namespace {

constexpr std::uintmax_t kMostOutputBytes = 16 << 20;

}  // namespace

ShellCommand::ShellCommand(asio::io_context& io, const std::string& command,
                           const Environment& environment, std::string_view input, Duration limit,
                           OnEnded on_ended)
    : limit_(limit), on_ended_(std::move(on_ended)), alarm_(io) {
  try {
    const MemoryFile given("dtrain-event", input);
    const int output = output_.emplace("dtrain-hook", "").fd();
    const std::array descriptors{open_file(given.path(), O_RDONLY), duplicate(output),
                                 duplicate(output)};
    pid_ = spawn({{"/bin/sh", "-c", command}, environment, descriptors});
  } catch (const std::system_error& error) {
    problem_ = strf("could not start: {}", error.what());
  }
  alarm_.set(Time(), [this] { look(); });
}

void ShellCommand::look() {
  if (pid_ != 0) {
    siginfo_t ended{};
    ::waitid(P_PID, static_cast<id_t>(pid_), &ended, WEXITED | WNOHANG | WNOWAIT);
    std::error_code ignored;
    const bool is_flooding = fs::file_size(output_.value().path(), ignored) > kMostOutputBytes;
    if (ended.si_pid == 0 && Clock::now() < began_ + limit_ && !is_flooding)
      return alarm_.set_in(std::chrono::milliseconds(20), [this] { look(); });
    const int status = reap();
    if (ended.si_pid == 0) {
      problem_ = is_flooding ? "wrote too much"
                             : strf("did not end within {} (--hook-timeout)",
                                    format_seconds(to_seconds(limit_)));
    } else if (status != 0) {
      problem_ = WIFEXITED(status) ? strf("exited with status {}", WEXITSTATUS(status))
                                   : "was killed by " + signal_name(WTERMSIG(status));
    }
    const std::string text = try_read_file(output_.value().path(), kMostOutputBytes).value_or("");
    const std::string_view all = trim(text);
    if (!problem_.empty() && !all.empty())
      problem_ += ": " + printable(head_of(all.substr(all.rfind('\n') + 1), 300));
  }
  std::exchange(on_ended_, nullptr)(std::string(problem_));
}

int ShellCommand::reap() {
  int status = 0;
  if (const pid_t pid = std::exchange(pid_, 0); pid != 0) {
    kill_child(pid);
    // One that is stuck in a driver, as a check of a broken GPU may be, must not hold us too.
    for (int tries = 0; tries < 100 && ::waitpid(pid, &status, WNOHANG) == 0; ++tries)
      ::usleep(1000);
  }
  return status;
}

}  // namespace dtrain::launch
