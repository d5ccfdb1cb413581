#include "launcher/job/frontend.h"

#include <fcntl.h>

#include <algorithm>
#include <csignal>

#include "dtrain/config/launch_syntax.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

std::vector<int> numbers_of(const std::vector<std::string>& names) {
  std::vector<int> signals;
  std::ranges::transform(names, std::back_inserter(signals), config::parse_signal);
  return signals;
}

std::vector<int> with_passed_on(std::vector<int> signals) {
  signals.insert(signals.end(), {SIGUSR1, SIGUSR2, SIGWINCH});
  // SLURM sends this two seconds before SIGSTOP. It would stop only the launcher, whose ranks would
  // then run out of their lease. With a terminal it is Ctrl-Z, and stops the launcher as usual.
  if (!UniqueFd(::open("/dev/tty", O_RDONLY | O_CLOEXEC))) signals.push_back(SIGTSTP);
  return signals;
}

}  // namespace

Frontend::Frontend(const LaunchOptions& options, Callbacks callbacks)
    : stopping_signals_(numbers_of(options.signals_to_handle)),
      grace_(from_seconds(options.shutdown_timeout)),
      callbacks_(std::move(callbacks)),
      console_(io_),
      signals_(io_, with_passed_on(stopping_signals_), [this](int signal) { on_signal(signal); }) {}

Verdict Frontend::run() {
  io_.run();
  return verdict_.value_or(Verdict{});
}

void Frontend::on_signal(int signal) {
  if (std::ranges::count(stopping_signals_, signal) > 0) {
    was_interrupted_ = true;
    return verdict_ ? flush() : callbacks_.on_interrupt(signal);
  }
  if (verdict_ || signal == SIGTSTP) return;
  return signal == SIGWINCH ? callbacks_.on_resize() : callbacks_.on_signal_for_ranks(signal);
}

void Frontend::end(const Verdict& verdict, const RunRecord* record) {
  if (verdict_) return;
  verdict_ = verdict;
  record_ = record;
  flush();
}

// After success the reader may take its time, as with any program in a pipeline. Otherwise
// someone is waiting for the exit status.
void Frontend::flush() {
  const bool failed = verdict_->status == Verdict::Status::kFailed;
  std::optional<Duration> patience;
  if (failed) patience = std::clamp<Duration>(grace_, 1s, 10s);
  if (was_interrupted_ || verdict_->status == Verdict::Status::kStopped) patience = 1s;
  console_.flush(patience, [this, failed] {
    if (record_ != nullptr && !failed && !console_.has_lost_output())
      record_->remove_if_temporary();
    io_.stop();
  });
}

}  // namespace dtrain::launch
