#include "launcher/job/tracker_process.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>

#include "dtrain/text.h"
#include "launcher/plan/programs.h"
#include "launcher/plan/tracking.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/spawn.h"
#include "runtime/ipc/descriptor_passing.h"

namespace dtrain::launch {

TrackerProcess::TrackerProcess(asio::io_context& io, const Job& job,
                               std::function<void(const std::string&)> say)
    : say_(std::move(say)),
      advice_(advice_to_send_the_rest(job.paths.run_dir, job.options().track,
                                      job.options().track_weights)),
      socket_(io),
      alarm_(io) {
  try {
    auto [ours, theirs] = make_socket_pair();
    const std::array descriptors{duplicate(theirs.get()), open_file("/dev/null", O_WRONLY),
                                 std::move(theirs)};
    pid_ = spawn({{find_dtrain(job), "tracker", job.paths.run_dir, job.options().track,
                   job.options().track_weights ? "weights" : "no-weights"},
                  tracker_environment(job),
                  descriptors,
                  {},
                  signals_to_the_job()});
    socket_.assign(ours.release());
    read();
  } catch (const std::runtime_error& error) {
    say_(strf("warning: cannot track the run: {}; {}", error.what(), advice_));
  }
}

// Its standard error comes here, so that its lines keep their place among the ranks'.
void TrackerProcess::read() {
  socket_.async_wait(
      asio::posix::stream_descriptor::wait_read, lifetime_.guard([this](const auto& /*error*/) {
        if (pid_ == 0) return;
        std::array<char, 4096> block;
        const ssize_t count = ::recv(socket_.native_handle(), block.data(), block.size(), 0);
        if (count <= 0) return end();
        unread_.append(block.data(), static_cast<std::size_t>(count));
        for (std::size_t end = 0; (end = unread_.find('\n')) != std::string::npos;
             unread_.erase(0, end + 1)) {
          constexpr std::string_view kName = "dtrain: ";
          const std::size_t begin = unread_.starts_with(kName) ? kName.size() : 0;
          say_(unread_.substr(begin, end - begin));
        }
        read();
      }));
}

void TrackerProcess::finish(bool is_in_a_hurry, std::function<void()> on_done) {
  if (pid_ == 0) return on_done();
  on_done_ = std::move(on_done);
  ::shutdown(socket_.native_handle(), SHUT_WR);
  if (is_in_a_hurry) alarm_.set_in(std::chrono::seconds(10), [this] { give_up(); });
}

void TrackerProcess::give_up() {
  if (pid_ != 0) say_("not waiting for the tracker; " + advice_);
  end();
}

void TrackerProcess::end() {
  if (!kill() && !on_done_) say_("warning: the run is no longer being tracked; " + advice_);
  alarm_.cancel();
  if (on_done_) std::exchange(on_done_, nullptr)();
}

bool TrackerProcess::kill() {
  const pid_t pid = std::exchange(pid_, 0);
  if (pid == 0 || !is_unreaped_child(pid)) return pid == 0;
  // While it is stopped it reaps nothing, so the numbers below it stay those of its own processes.
  ::kill(pid, SIGSTOP);
  for (const pid_t process : with_descendants({pid})) ::kill(process, SIGKILL);
  int status = 0;
  ::waitpid(pid, &status, 0);
  return status == 0;
}

}  // namespace dtrain::launch
