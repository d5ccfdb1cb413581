#include "launcher/agent/activity.h"

#include "dtrain/text.h"
#include "launcher/plan/machine.h"
#include "launcher/process/process_tree.h"

namespace dtrain::launch {
namespace {

std::optional<Time> moment(std::int64_t nanoseconds) {
  return nanoseconds == 0 ? std::nullopt
                          : std::optional(Time(std::chrono::nanoseconds(nanoseconds)));
}

std::int64_t cpu_ticks_of_tree(int pid) {
  std::int64_t ticks = 0;
  for (const pid_t member : with_descendants({pid}))
    ticks += status_of(member).value_or(ProcessStatus{}).cpu_ticks;
  return ticks;
}

}  // namespace

void Activity::on_started(int pid, Time now) {
  pid_ = pid;
  last_busy_ = now;
}

bool Activity::counts(ProgressSource source) const {
  if (options_.progress_from != ProgressSource::kAuto) return options_.progress_from == source;
  return options_.has_fixed_hang_timeout() || source == ProgressSource::kSteps || !is_training();
}

std::optional<Time> Activity::last_progress(Time now) {
  std::optional<Time> last;
  if (counts(ProgressSource::kOutput)) last = output_.last_activity(now);
  if (counts(ProgressSource::kSteps)) last = std::max(last, moment(slot_.last_sign_of_life));
  if (counts(ProgressSource::kHeartbeat) && plan_.variables.contains(kHeartbeatFileVariable)) {
    // Only the change counts, since the file's time comes from a clock that can be set.
    std::error_code missing;
    const auto heartbeat = fs::last_write_time(plan_.heartbeat_file(), missing);
    if (std::exchange(heartbeat_, heartbeat) != heartbeat) last_heartbeat_ = now;
    last = std::max(last, last_heartbeat_);
  }
  return last;
}

bool Activity::has_shown_progress(Time now) { return last_progress(now).has_value(); }

Duration Activity::idle_for(bool cpu_counts, Time now) {
  // A rank that waits for a slow reader is held up by us, whatever else counts.
  if (pid_ == 0 || output_.last_activity(now) == now) return {};
  std::optional<Time> last = last_progress(now);
  if (counts(ProgressSource::kSteps)) last = std::max(last, moment(slot_.last_collective));
  if (cpu_counts && (!is_training() || options_.has_fixed_hang_timeout())) {
    // A thread that merely wakes now and then uses a tick or two.
    const std::int64_t ticks = cpu_ticks_of_tree(pid_);
    const auto idle_ticks = static_cast<std::int64_t>(to_seconds(now - last_busy_));
    if (std::abs(ticks - std::exchange(cpu_ticks_, ticks)) > idle_ticks + 2) last_busy_ = now;
  }
  return now - std::max(last_busy_, last.value_or(last_busy_));
}

bool Activity::is_busy(Time now) {
  constexpr double kBusyTicksPerSecond = 10;
  constexpr double kBusyBytesPerSecond = 200e3;
  const double seconds = to_seconds(now - effort_.at);
  if (seconds < 0.5) return is_busy_;
  Effort effort{now};
  for (const pid_t member : with_descendants({pid_})) {
    effort.cpu_ticks += main_thread_status_of(member).value_or(ProcessStatus{}).cpu_ticks;
    const std::string traffic = try_read_file(strf("/proc/{}/io", member)).value_or("");
    effort.bytes += number_after(traffic, "rchar:") + number_after(traffic, "wchar:");
  }
  const Effort before = std::exchange(effort_, effort);
  is_busy_ =
      static_cast<double>(effort.cpu_ticks - before.cpu_ticks) > kBusyTicksPerSecond * seconds ||
      static_cast<double>(effort.bytes - before.bytes) > kBusyBytesPerSecond * seconds;
  return is_busy_;
}

}  // namespace dtrain::launch
