#include "dtrain/checkpoint/checkpointer.h"

#include <algorithm>
#include <cmath>

#include "dtrain/checkpoint/archive.h"
#include "dtrain/config/resume.h"
#include "dtrain/error.h"
#include "dtrain/run_directory.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/text.h"
#include "runtime/rank_environment.h"

namespace dtrain {
namespace {

constexpr std::chrono::milliseconds kBetweenCheckIns(50);
constexpr std::int64_t kMostStepsBetweenCheckIns = 100;
// Snapshots in memory may take one part in so many of the time.
constexpr int kSnapshotBudget = 150;

// The first places of a check-in's message, which is summed over the ranks. The losses follow.
enum CheckInField {
  kWantsStop,
  kAskedToSave,
  kWantsSave,
  kWantsSnapshot,
  kStepsToNext,
  kCheckInFields
};

}  // namespace

fs::path default_checkpoint_folder() {
  const std::string run = value_of(current_environment(), kRunDirVariable);
  return RunDirectory(run.empty() ? "." : run).checkpoints().lexically_normal();
}

Checkpointer::Checkpointer(CheckpointOptions options, Group group)
    : options_(std::move(options)), group_(std::move(group)) {
  if (options_.keep < 1) throw InputError("a Checkpointer must keep at least 1 checkpoint");
  if (group_.rank() == 0 && !options_.folder.empty())
    archive_ = std::make_unique<detail::Archive>(options_.folder, options_.keep);
  if (!options_.tracks_default_generators) return;
  track("cpu-random", at::globalContext().defaultGenerator(c10::kCPU));
  track("device-random", at::globalContext().defaultGenerator(group_.device()));
}

Checkpointer::~Checkpointer() = default;

std::int64_t Checkpointer::restore() {
  std::string snapshot;
  std::string refusal;
  report_phase(Phase::kStarting);
  try {
    if (archive_) snapshot = archive_->read_latest();
  } catch (const InputError& error) {
    refusal = error.what();
  }
  if (refusal = group_.broadcast(refusal); !refusal.empty()) throw InputError(refusal);
  snapshot = group_.broadcast(snapshot);
  if (!snapshot.empty()) {
    const auto [manifest, tensors] = detail::Archive::unpack(snapshot);
    config::check_resumable(manifest.config, options_.config,
                            strf("the checkpoint of step {}", manifest.step));
    TrainingState::restore(group_, tensors, manifest.world_size);
    step_ = manifest.step;
    step_seconds_ = manifest.step_seconds;
    last_saved_ = group_.broadcast(saved_step());
    // It may be the best, and have been on its way to the disk when the last attempt ended.
    if (manifest.score && step_ > last_saved_) take_snapshot(/*to_disk=*/true, manifest.score);
    detail::report_restored_steps(std::chrono::duration<double>(step_seconds_));
  }
  step_began_ = Clock::now();
  return step_;
}

void Checkpointer::note_step_time() {
  const Clock::time_point now = Clock::now();
  detail::report_step_done(step_began_, now);
  since_check_in_ += now - step_began_;
  step_seconds_ += std::chrono::duration<double>(now - step_began_).count();
  step_began_ = now;
}

bool Checkpointer::after_step(std::int64_t step, const StepEnd& end) {
  step_ = step;
  note_step_time();
  losses_.push_back(end.loss.defined() ? end.loss.detach() : at::zeros({}, group_.device()));
  const bool is_due = end.save || (options_.every_steps > 0 && step % options_.every_steps == 0);
  const bool goes_on = (!is_due && !end.check_in && step < next_check_in_) || confer(end, is_due);
  report_step(step + 1);
  return goes_on;
}

bool Checkpointer::confer(const StepEnd& end, bool save_is_due) {
  const Decision decision = check_in();
  const std::optional<Score> score =
      end.on_check_in ? end.on_check_in(decision.losses) : std::nullopt;
  const bool to_disk = save_is_due || score || decision.save || decision.stop;
  if (to_disk || decision.snapshot) take_snapshot(to_disk, score);
  if (decision.stop) save();
  step_began_ = Clock::now();
  return !decision.stop;
}

// At most twice as many as last time, in case the first steps were unusually quick.
std::int64_t Checkpointer::steps_until_next_check_in() const {
  const std::int64_t steps = std::ssize(losses_);
  const std::int64_t fitting =
      kBetweenCheckIns * steps / std::max(since_check_in_, Clock::duration(1));
  return std::clamp<std::int64_t>(fitting, 1, std::min(2 * steps, kMostStepsBetweenCheckIns));
}

Checkpointer::Decision Checkpointer::check_in() {
  report_phase(Phase::kWaiting);
  const at::Tensor own = at::stack(losses_).flatten().to(c10::kCPU, at::kDouble);
  TORCH_CHECK(own.numel() == std::ssize(losses_), "a step's loss must be one number");
  const at::Tensor message = at::cat({at::zeros({kCheckInFields}, at::kDouble), own});
  const std::span fields(message.data_ptr<double>(), static_cast<std::size_t>(message.numel()));
  fields[kWantsStop] = detail::StopSignals::ask_to_stop() ? 1 : 0;
  const Clock::time_point now = Clock::now();
  const bool is_asked = signals_.take_request_to_save() && now >= std::exchange(echo_until_, {});
  fields[kAskedToSave] = is_asked ? 1 : 0;
  // Only rank 0 looks at the clock, so that the ranks cannot disagree.
  if (group_.rank() == 0) fields[kStepsToNext] = static_cast<double>(steps_until_next_check_in());
  if (archive_) {
    if (options_.every_seconds > 0 &&
        now - saved_at_ >= std::chrono::duration<double>(options_.every_seconds))
      fields[kWantsSave] = 1;
    fields[kWantsSnapshot] = archive_->has_memory() && now >= next_snapshot_ ? 1 : 0;
  }
  group_.all_reduce(message);
  // One signal to the launcher reaches the ranks a moment apart, and must not save twice.
  if (fields[kAskedToSave] > 0 && !is_asked) echo_until_ = now + std::chrono::seconds(1);

  const auto losses = fields.subspan(kCheckInFields);
  const auto bad =
      std::ranges::find_if_not(losses, [](double loss) { return std::isfinite(loss); });
  if (bad != losses.end())
    refuse_loss(step_ + 1 - (losses.end() - bad), own[bad - losses.begin()].item<double>());
  losses_.clear();
  since_check_in_ = {};
  next_check_in_ = step_ + std::llround(fields[kStepsToNext]);
  return {fields[kWantsStop] > 0,
          fields[kAskedToSave] + fields[kWantsSave] > 0,
          fields[kWantsSnapshot] > 0,
          {losses.begin(), losses.end()}};
}

void Checkpointer::refuse_loss(std::int64_t step, double own_loss) {
  const std::vector<double> losses = group_.all_gather(own_loss);
  const auto bad =
      std::ranges::find_if_not(losses, [](double loss) { return std::isfinite(loss); });
  const int member = bad == losses.end() ? 0 : static_cast<int>(bad - losses.begin());
  const int rank = group_.broadcast(group_.job_rank(), member);
  wait_for_disk();
  throw NonFiniteError(strf("the loss is not finite ({}) at step {} on rank {}; lower the learning "
                            "rate or look for a bad sample. Nothing from that step on was saved",
                            std::isnan(losses[member]) ? "nan" : "inf", step, rank),
                       rank);
}

// The loss was still finite, but its gradient need not have been.
void Checkpointer::check_parameters() {
  const std::vector<std::string> names = group_.all_gather(find_non_finite_parameter());
  const auto bad = std::ranges::find_if_not(names, &std::string::empty);
  if (bad == names.end()) return;
  const int rank = group_.broadcast(group_.job_rank(), static_cast<int>(bad - names.begin()));
  wait_for_disk();
  throw NonFiniteError(strf("{} is not finite after step {} on rank {}; lower the learning rate. "
                            "That state was not saved",
                            printable(*bad), step_, rank),
                       rank);
}

void Checkpointer::take_snapshot(bool to_disk, const std::optional<Score>& score) {
  if (to_disk) check_parameters();
  if (options_.folder.empty()) return;
  report_phase(Phase::kSaving);
  const Clock::time_point began = Clock::now();
  const TensorMap tensors = capture(group_);
  if (to_disk) last_saved_ = step_;
  if (!archive_) return;
  const auto snapshot =
      detail::Archive::pack({step_, group_.size(), step_seconds_, score, options_.config}, tensors);
  archive_->remember(step_, snapshot);
  // One slow snapshot, such as the first, says little about the next.
  const Clock::duration pause = (Clock::now() - began) * kSnapshotBudget;
  const Clock::duration previous = std::exchange(snapshot_pause_, pause);
  next_snapshot_ = began + std::min(pause, previous);
  if (!to_disk) return;
  archive_->write(snapshot);
  saved_at_ = Clock::now();
}

void Checkpointer::save() {
  if (!losses_.empty()) check_in();
  if (step_ > last_saved_) take_snapshot(/*to_disk=*/true, std::nullopt);
  wait_for_disk();
}

// Every rank waits: one that ended now would have the launcher stop the writer.
void Checkpointer::wait_for_disk() {
  report_phase(Phase::kSaving);
  saved_step();
  report_phase(Phase::kWaiting);
  group_.barrier();
}

std::int64_t Checkpointer::saved_step() { return archive_ ? archive_->flush() : 0; }

}  // namespace dtrain
