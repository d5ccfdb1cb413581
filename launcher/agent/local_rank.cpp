#include "launcher/agent/local_rank.h"

#include <sys/wait.h>
#include <unistd.h>

#include "dtrain/text.h"
#include "launcher/process/process_tree.h"

namespace dtrain::launch {
namespace {

constexpr std::size_t kMaxEvidenceBytes = 1 << 20;

RankPlan with_folder(RankPlan plan) {
  std::error_code ignored;  // reported with the first write
  fs::create_directories(plan.log_dir, ignored);
  return plan;
}

std::int64_t cpu_ticks_of_tree(int pid) {
  std::int64_t ticks = 0;
  for (const pid_t member : with_descendants({pid}))
    ticks += status_of(member).value_or(ProcessStatus{}).cpu_ticks;
  return ticks;
}

double seconds_of(std::int64_t nanoseconds) { return static_cast<double>(nanoseconds) * 1e-9; }

std::optional<WorkDone> work_in(const ProgressSlot& slot) {
  if (slot.last_step_ended == 0) return std::nullopt;
  const double now = to_seconds(Clock::now().time_since_epoch());
  return WorkDone{.restored = seconds_of(slot.step_time_restored),
                  .added = seconds_of(slot.step_time),
                  .since_first_step = now - seconds_of(slot.first_step_began),
                  .since_last_step = now - seconds_of(slot.last_step_ended),
                  .saving = seconds_of(slot.saving_time)};
}

// Counts a page that several ranks share, as forked ones do, for each of them.
std::int64_t resident_bytes(int pid) {
  const auto pages = split(try_read_file(strf("/proc/{}/statm", pid)).value_or(""), ' ');
  return pages.size() < 2 ? 0 : to_integer(pages[1]).value_or(0) * ::sysconf(_SC_PAGESIZE);
}

}  // namespace

LocalRank::LocalRank(asio::io_context& io, const OutputTargets& targets, RankPlan plan,
                     const ProgressSlot& progress, bool will_report)
    : plan_(with_folder(std::move(plan))),
      progress_(progress),
      will_report_(will_report),
      output_(io, targets, plan_) {}

LocalRank::~LocalRank() {
  std::error_code ignored;
  if (fs::file_size(plan_.stacks_file(), ignored) == 0) fs::remove(plan_.stacks_file(), ignored);
}

void LocalRank::on_started(int pid) {
  pid_ = pid;
  last_busy_ = Clock::now();
}

RankEnd LocalRank::on_exited(int wait_status) {
  has_ended_ = true;
  output_.drain();
  RankEnd end{.exit_code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0,
              .signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0,
              .work = work_in(progress_)};
  if (end.succeeded()) return end;
  end.stderr_tail = output_.stderr_tail();
  end.error_file = try_read_file(plan_.error_file(), kMaxEvidenceBytes).value_or(error_);
  return end;
}

void LocalRank::look_for_progress(Time now) {
  const auto note = [this](std::optional<Time> when) {
    last_progress_ = std::max(last_progress_, when);
  };
  note(output_.last_activity(now));
  if (const std::int64_t reported = progress_.last_sign_of_life)
    note(Time(std::chrono::nanoseconds(reported)));
  // Only the change counts, since the file's time comes from a clock that can be set.
  std::error_code missing;
  const auto heartbeat = fs::last_write_time(plan_.heartbeat_file(), missing);
  if (std::exchange(heartbeat_, heartbeat) != heartbeat) note(now);
}

bool LocalRank::has_shown_progress() {
  look_for_progress(Clock::now());
  return last_progress_.has_value();
}

RankProgress LocalRank::inspect(bool cpu_counts) {
  const Time now = Clock::now();
  look_for_progress(now);
  RankProgress seen{.rank = plan_.rank,
                    .phases_entered = progress_.phases_entered,
                    .step = progress_.step,
                    .phase = progress_.phase,
                    .taken_at = to_seconds(now.time_since_epoch()),
                    .seconds_on_its_own = seconds_of(progress_.time_on_its_own),
                    .memory_bytes = resident_bytes(pid_)};
  const bool may_take_long = (will_report_ || seen.phases_entered > 0) &&
                             (seen.phase == Phase::kStarting || seen.phase == Phase::kSaving);
  if (pid_ == 0 || (may_take_long && !is_paused_)) return seen;
  if (cpu_counts) {
    // A thread that merely wakes now and then uses a tick or two.
    const std::int64_t ticks = cpu_ticks_of_tree(pid_);
    const auto idle_ticks = static_cast<std::int64_t>(to_seconds(now - last_busy_));
    if (std::abs(ticks - std::exchange(cpu_ticks_, ticks)) > idle_ticks) last_busy_ = now;
  }
  seen.idle_seconds = to_seconds(now - std::max(last_busy_, last_progress_.value_or(last_busy_)));
  return seen;
}

bool LocalRank::prepare_for_stacks() {
  std::error_code not_hooked;
  const std::uintmax_t size = fs::file_size(plan_.stacks_file(), not_hooked);
  stacks_start_ = not_hooked || has_ended_ || is_paused_ ? std::nullopt : std::optional(size);
  return stacks_start_.has_value();
}

std::string LocalRank::stacks() const {
  if (!stacks_start_) return "";
  const std::string all =
      try_read_file(plan_.stacks_file(), *stacks_start_ + kMaxEvidenceBytes).value_or("");
  return all.substr(std::min(*stacks_start_, all.size()));
}

}  // namespace dtrain::launch
