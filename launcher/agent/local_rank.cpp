#include "launcher/agent/local_rank.h"

#include <sys/wait.h>

#include "launcher/process/process_tree.h"

namespace dtrain::launch {
namespace {

constexpr std::size_t kMaxEvidenceBytes = 1 << 20;

RankPlan with_folder(RankPlan plan) {
  std::error_code ignored;  // reported with the first write
  fs::create_directories(plan.log_dir, ignored);
  return plan;
}

double seconds_of(std::int64_t nanoseconds) { return static_cast<double>(nanoseconds) * 1e-9; }

WorkDone::Steps steps_in(const ProgressSlot& slot) {
  return {slot.first_step, slot.step + 1 - std::max<std::int64_t>(slot.first_step, 1)};
}

std::optional<WorkDone> work_in(const ProgressSlot& slot) {
  if (slot.last_step_ended == 0) return std::nullopt;
  const double now = to_seconds(Clock::now().time_since_epoch());
  WorkDone work{.restored = seconds_of(slot.step_time_restored),
                .added = seconds_of(slot.step_time),
                .since_first_step = now - seconds_of(slot.first_step_began),
                .since_last_step = now - seconds_of(slot.last_step_ended),
                .saving = seconds_of(slot.saving_time)};
  if (slot.phases_entered == 0 && slot.has_checkpointer == 0) work.steps = steps_in(slot);
  return work;
}

bool is_stopped_by_a_debugger(int pid) {
  return pid != 0 && status_of(pid).value_or(ProcessStatus{}).state == 't';
}

}  // namespace

LocalRank::LocalRank(asio::io_context& io, const OutputTargets& targets, const Job& job,
                     RankPlan plan, StreamEnds ends, const ProgressSlot& progress,
                     Probes::Send send)
    : plan_(with_folder(std::move(plan))),
      progress_(progress),
      will_report_(job.kind == Job::Kind::kWorker),
      has_hang_timeout_(job.options().hang_timeout || job.options().learns_hang_timeout),
      output_(io, targets, plan_, std::move(ends)),
      activity_(job.options(), plan_, output_, progress),
      probes_(plan_.stacks_file(), std::move(send)) {}

LocalRank::~LocalRank() {
  std::error_code ignored;
  if (fs::file_size(plan_.stacks_file(), ignored) == 0) fs::remove(plan_.stacks_file(), ignored);
}

void LocalRank::on_started(int pid) {
  pid_ = pid;
  activity_.on_started(pid, Clock::now());
}

RankEnd LocalRank::on_exited(int wait_status) {
  has_ended_ = true;
  return with_evidence({.exit_code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0,
                        .signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0});
}

RankEnd LocalRank::foreseen_end() {
  return with_evidence({.exit_code = probes_.ending().value_or(probe::Ending{}).status});
}

RankEnd LocalRank::with_evidence(RankEnd end) {
  output_.drain();
  end.work = work_in(progress_);
  if (end.succeeded()) return end;
  const probe::Ending ending = probes_.ending().value_or(probe::Ending{});
  end.lost_peer = lost_peer_;
  end.stderr_tail = output_.tail(Stream::kErr);
  end.error_file = try_read_file(plan_.error_file(), kMaxEvidenceBytes)
                       .value_or(ending.error ? ending.error->to_json() : error_);
  if (!probes_.was_present()) return end;
  end.probed = {ending.exit_message, output_.tail(Stream::kOut),   {},
                ending.collectives,  probes_.ending().has_value(), ending.incident};
  const Time last_step(std::chrono::nanoseconds(progress_.last_step_ended.load()));
  for (const Stream stream : kStreams)
    end.probed->stepped_after_output[stream] = output_.last_write(stream) < last_step;
  return end;
}

RankProgress LocalRank::inspect(Depth depth, bool cpu_counts) {
  const Time now = Clock::now();
  RankProgress seen{.rank = plan_.rank,
                    .phases_entered = progress_.phases_entered,
                    .step = progress_.step,
                    .phase = progress_.phase,
                    .taken_at = to_seconds(now.time_since_epoch()),
                    .seconds_on_its_own = seconds_of(progress_.time_on_its_own),
                    .is_training = activity_.is_training(),
                    .is_checking_in = progress_.check_ins_under_way > 0,
                    .data_wait = probes_.data_wait()};
  if (depth != Depth::kProgress)
    seen.memory_bytes = resident_bytes(probes_.pid() != 0 ? probes_.pid() : pid_);
  const std::int64_t steps = seen.phases_entered == 0 ? steps_in(progress_).count : 0;
  if (const auto work = work_in(progress_); work && steps > 1) {
    // A rank that has gone without a step for long is not making any.
    const double each = work->added / static_cast<double>(steps - 1);
    seen.steps_per_second = work->since_last_step > 3 * each ? 0 : 1 / each;
  }
  const bool may_take_long =
      (will_report_ || seen.phases_entered > 0 || progress_.has_checkpointer != 0) &&
      (seen.phase == Phase::kStarting || seen.phase == Phase::kSaving);
  if (may_take_long && !is_paused_) return seen;
  // Looking into /proc is not free, so it is left out where no finding could come of it.
  const bool may_stall = has_hang_timeout_ || seen.is_training || probes_.was_present();
  seen.idle_seconds = to_seconds(activity_.idle_for(cpu_counts && may_stall, now));
  if (may_stall && seen.idle_seconds > 0.1) {
    seen.is_busy = activity_.is_busy(now);
    seen.is_attended = is_stopped_by_a_debugger(pid_) || is_stopped_by_a_debugger(probes_.pid());
  }
  return seen;
}

}  // namespace dtrain::launch
