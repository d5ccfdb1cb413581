#include "dtrain/checkpoint/checkpointer.h"

#include <ATen/Context.h>

#include "dtrain/checkpoint/loss_watch.h"
#include "dtrain/checkpoint/step_timer.h"
#include "dtrain/checkpoint/storage.h"
#include "dtrain/config/resume.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "runtime/rank_environment.h"
#include "runtime/snapshot/pacing.h"

namespace dtrain {

struct Checkpointer::Parts {
  runtime::Pacing pacing;
  detail::LossWatch losses;
  detail::StepTimer timer;
  std::optional<detail::CheckpointStorage> storage;
  /// What the ranks agreed on at the end of this step, if they checked in.
  std::optional<runtime::Pacing::Decision> decision;
};

fs::path default_checkpoint_folder() {
  const std::string run = value_of(current_environment(), kRunDirVariable);
  return RunDirectory(run.empty() ? "." : run).checkpoints().lexically_normal();
}

Checkpointer::Checkpointer(CheckpointOptions options, Group group)
    : options_(std::move(options)),
      group_(std::move(group)),
      parts_(new Parts{
          {{group_.rank() == 0, options_.every_steps, options_.every_seconds}, Clock::now()},
          detail::LossWatch(group_)}) {
  if (options_.keep < 1) throw InputError("a Checkpointer must keep at least 1 checkpoint");
  if (!options_.folder.empty()) options_.folder = fs::absolute(options_.folder);
  if (!options_.tracks_default_generators) return;
  track("cpu-random", at::globalContext().defaultGenerator(c10::kCPU));
  track("device-random", at::globalContext().defaultGenerator(group_.device()));
}

Checkpointer::~Checkpointer() = default;

// Opening it is a collective, which the constructor is not.
detail::CheckpointStorage& Checkpointer::storage() {
  if (!parts_->storage)
    parts_->storage.emplace(group_, options_.folder, options_.keep, options_.config);
  return *parts_->storage;
}

bool Checkpointer::can_restore() { return storage().holds_state(); }

std::int64_t Checkpointer::restore() {
  report_phase(Phase::kStarting);
  // What the storage knows of the latest snapshot is from when it was opened.
  if (step_ > 0) parts_->storage.reset();
  const auto restored = storage().restore([this](const auto& info, detail::SavedState& state) {
    config::check_resumable(info.config, options_.config,
                            strf("the checkpoint of step {}", info.step));
    load(group_, state, info.world_size);
  });
  if (restored) {
    step_ = restored->info.step;
    last_saved_ = restored->is_saved ? step_ : 0;
    parts_->timer.restore(restored->info.step_seconds);
  }
  parts_->timer.begin_step();
  return step_;
}

bool Checkpointer::after_step(std::int64_t step, const StepEnd& end) {
  const std::vector<double> losses = end_step(step, end.loss, end.check_in || end.save);
  const bool calls_back = !losses.empty() && end.on_check_in;
  return save_if_due(end.save, calls_back ? end.on_check_in(losses) : std::nullopt);
}

std::vector<double> Checkpointer::end_step(std::int64_t step, const at::Tensor& loss,
                                           bool must_check_in) {
  runtime::Pacing& pacing = parts_->pacing;
  step_ = step;
  pacing.note_step(parts_->timer.end_step());
  parts_->losses.add(loss);
  parts_->decision.reset();
  const bool is_due = must_check_in || pacing.is_save_due(step) || pacing.is_check_in_due(step);
  return is_due ? check_in() : std::vector<double>{};
}

bool Checkpointer::save_if_due(bool must_save, const std::optional<Score>& score) {
  must_save = must_save || score || parts_->pacing.is_save_due(step_);
  if (must_save && !parts_->decision) check_in();
  const auto decision = std::exchange(parts_->decision, std::nullopt);
  if (decision) {
    const bool is_for_disk = must_save || decision->save;
    if (is_for_disk || decision->snapshot) take_snapshot(is_for_disk, score);
    if (decision->stop) save();
    parts_->timer.begin_step();
  }
  report_step(step_ + 1);
  return !decision || !decision->stop;
}

std::vector<double> Checkpointer::check_in() {
  report_phase(Phase::kWaiting);
  const bool can_snapshot = storage().can_snapshot();
  const Clock::time_point now = Clock::now();
  runtime::Pacing::Vote votes = parts_->pacing.vote(
      {detail::StopSignals::ask_to_stop(), signals_.take_request_to_save(), can_snapshot}, now);
  try {
    std::vector<double> losses = parts_->losses.sum_over_ranks(step_, votes);
    parts_->decision = parts_->pacing.decide(step_, votes, now);
    return losses;
  } catch (const NonFiniteError&) {
    wait_for_disk();
    throw;
  }
}

void Checkpointer::take_snapshot(bool is_for_disk, const std::optional<Score>& score) {
  report_phase(Phase::kSaving);
  const Clock::time_point began = Clock::now();
  const runtime::CheckpointInfo info{step_, group_.size(), parts_->timer.total_seconds(), score};
  std::optional<std::string> non_finite;
  if (storage().is_enabled()) {
    non_finite = storage().take_snapshot(held_tensors(group_.rank()), info, is_for_disk);
    detail::report_saving(Clock::now() - began);
  } else if (std::string name = find_non_finite_parameter();
             group_.all_reduce(name.size(), Reduction::kMax) > 0) {
    non_finite = std::move(name);
  }
  parts_->pacing.note_snapshot(began, Clock::now(), is_for_disk);
  if (!is_for_disk) return;
  if (non_finite) refuse_parameter(*non_finite);
  last_saved_ = step_;
}

// The loss was still finite, but its gradient need not have been.
void Checkpointer::refuse_parameter(const std::string& own_non_finite) {
  const auto [rank, key] = detail::first_to_say(group_, own_non_finite);
  wait_for_disk();
  throw NonFiniteError(strf("{} is not finite after step {} on rank {}; lower the learning rate. "
                            "That state was not saved",
                            printable(replace_all(key, "/", ".")), step_, rank),
                       rank);
}

void Checkpointer::save() {
  if (!parts_->losses.is_empty()) check_in();
  if (step_ > last_saved_) take_snapshot(/*is_for_disk=*/true, std::nullopt);
  wait_for_disk();
}

void Checkpointer::wait_for_disk() {
  report_phase(Phase::kSaving);
  const Clock::time_point began = Clock::now();
  saved_step();
  detail::report_saving(Clock::now() - began);
  report_phase(Phase::kWaiting);
}

std::int64_t Checkpointer::saved_step() {
  return parts_->storage ? parts_->storage->wait_for_disk() : 0;
}

}  // namespace dtrain
