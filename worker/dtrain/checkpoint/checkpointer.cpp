#include "dtrain/checkpoint/checkpointer.h"

#include <ATen/Context.h>

#include "dtrain/checkpoint/loss_watch.h"
#include "dtrain/checkpoint/saved_state.h"
#include "dtrain/checkpoint/share.h"
#include "dtrain/config/resume.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "runtime/rank_environment.h"
#include "runtime/snapshot/pacing.h"
#include "runtime/snapshot/storage.h"
#include "runtime/step_timer.h"

namespace dtrain {
namespace detail {

class GroupRanks final : public runtime::Ranks {
 public:
  explicit GroupRanks(Group group) : group_(std::move(group)) {}

  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }
  std::vector<std::string> all_gather(const std::string& bytes) override {
    return group_.all_gather(bytes);
  }
  std::string broadcast(const std::string& bytes) override { return group_.broadcast(bytes); }

 private:
  Group group_;
};

}  // namespace detail

namespace {

// Saving may take any time, so a rank that waited as part of it would hide a peer's hang.
int worst_of_all(const Group& group, int own) {
  report_phase(Phase::kWaiting);
  return group.all_reduce(own, Reduction::kMax);
}

}  // namespace

struct Checkpointer::Parts {
  runtime::Pacing pacing;
  detail::LossWatch losses;
  detail::GroupRanks ranks;
  runtime::StepTimer timer;
  std::optional<runtime::CheckpointStorage> storage;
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
          detail::LossWatch(group_),
          detail::GroupRanks(group_)}) {
  if (options_.keep < 1) throw InputError("a Checkpointer must keep at least 1 checkpoint");
  if (!options_.folder.empty()) options_.folder = fs::absolute(options_.folder);
  if (!options_.tracks_default_generators) return;
  track("cpu-random", at::globalContext().defaultGenerator(c10::kCPU));
  track("device-random", at::globalContext().defaultGenerator(group_.device()));
}

Checkpointer::~Checkpointer() = default;

// Opening it is a collective, which the constructor is not.
runtime::CheckpointStorage& Checkpointer::storage() {
  if (!parts_->storage)
    parts_->storage.emplace(parts_->ranks, options_.folder, options_.keep, options_.config);
  return *parts_->storage;
}

bool Checkpointer::can_restore() { return storage().holds_state(); }

std::int64_t Checkpointer::restore() {
  report_phase(Phase::kStarting);
  // What the storage knows of the latest snapshot is from when it was opened.
  if (step_ > 0) parts_->storage.reset();
  const auto restored = storage().restore([this](auto reader, const std::string& name) {
    const runtime::CheckpointInfo info = reader.manifest().info;
    config::check_resumable(info.config, options_.config,
                            strf("the checkpoint of step {}", info.step));
    detail::SavedState saved(reader, name);
    load(group_, saved, info.world_size);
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
  end_step(step, end.loss, end.check_in || end.save);
  return save_if_due(end.save);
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
  std::optional<std::string> non_finite;
  if (storage().is_enabled()) {
    non_finite = copy_state(is_for_disk, score);
    detail::report_saving(Clock::now() - began);
  } else if (std::string name = find_non_finite_parameter();
             worst_of_all(group_, name.empty() ? 0 : 1) > 0) {
    non_finite = std::move(name);
  }
  parts_->pacing.note_snapshot(began, Clock::now(), is_for_disk);
  if (!is_for_disk) return;
  if (non_finite) refuse_parameter(*non_finite);
  last_saved_ = step_;
}

/// If a parameter is not finite on any rank, nothing is kept, and all ranks return something: its
/// key where it is not, and else an empty string.
std::optional<std::string> Checkpointer::copy_state(bool is_for_disk,
                                                    const std::optional<Score>& score) {
  enum Result { kCopied, kNoMemory, kNotFinite };
  const detail::Share share(held_tensors(group_.rank()), storage().peers());
  std::optional<std::string> non_finite = is_for_disk ? share.check_the_rest() : std::nullopt;
  const auto places = storage().begin(share.pieces(), step_, is_for_disk);
  if (places && !non_finite) non_finite = share.copy_to(*places);
  const int own = places ? kCopied : kNoMemory;
  const int worst = worst_of_all(group_, non_finite ? kNotFinite : own);
  if (worst == kCopied)
    storage().submit({step_, group_.size(), parts_->timer.total_seconds(), score}, is_for_disk);
  return worst == kNotFinite ? std::optional(non_finite.value_or("")) : std::nullopt;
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
