#include "launcher/job/tracker_process.h"

#include <sys/socket.h>

#include "dtrain/text.h"
#include "launcher/plan/programs.h"
#include "launcher/plan/tracking.h"

namespace dtrain::launch {

TrackerProcess::TrackerProcess(asio::io_context& io, const Job& job,
                               std::function<void(const std::string&)> say)
    : say_(std::move(say)),
      advice_(advice_to_send_the_rest(job.paths.run_dir, job.options().track,
                                      job.options().track_weights)),
      alarm_(io) {
  // Its standard error comes here, so that its lines keep their place among the ranks'.
  const auto pass_on = [this](const Inbox::Message& line) {
    constexpr std::string_view kName = "dtrain: ";
    say_(line.bytes.substr(line.bytes.starts_with(kName) ? kName.size() : 0));
  };
  try {
    const std::vector<std::string> command{find_dtrain(job), "tracker", job.paths.run_dir,
                                           job.options().track,
                                           job.options().track_weights ? "weights" : "no-weights"};
    process_.emplace(io, command, tracker_environment(job),
                     std::vector{STDIN_FILENO, STDERR_FILENO},
                     Receiver{pass_on, /*takes_lines=*/true}, [this] { end(); });
  } catch (const std::runtime_error& error) {
    say_(strf("warning: cannot track the run: {}; {}", error.what(), advice_));
  }
}

void TrackerProcess::finish(bool is_in_a_hurry, std::function<void()> on_done) {
  if (!process_) return on_done();
  on_done_ = std::move(on_done);
  ::shutdown(process_->socket().fd(), SHUT_WR);
  if (is_in_a_hurry) alarm_.set_in(std::chrono::seconds(10), [this] { give_up(); });
}

void TrackerProcess::give_up() {
  if (process_) say_("not waiting for the tracker; " + advice_);
  end();
}

void TrackerProcess::end() {
  if (process_ && !process_->end() && !on_done_)
    say_("warning: the run is no longer being tracked; " + advice_);
  process_.reset();
  alarm_.cancel();
  if (on_done_) std::exchange(on_done_, nullptr)();
}

}  // namespace dtrain::launch
