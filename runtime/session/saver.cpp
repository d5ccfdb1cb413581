#include "runtime/session/saver.h"

#include "dtrain/log/logger.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/text.h"
#include "runtime/rank/progress.h"

namespace dtrain::runtime {
namespace {

/// Tells the launcher that the rank may stand still for as long as memory or a disk needs.
class Saving {
 public:
  Saving() { own_slot().phase = Phase::kSaving; }
  ~Saving() {
    own_slot().phase = Phase::kWaiting;
    report_alive();
  }
  Saving(const Saving&) = delete;
  Saving& operator=(const Saving&) = delete;
};

CheckIn::Duration in_ticks(std::chrono::duration<double> seconds) {
  return std::chrono::duration_cast<CheckIn::Duration>(seconds);
}

}  // namespace

void Saver::try_out(const CheckpointStorage& storage) {
  if (capture_.has_listed() || !storage.is_enabled()) return;
  capture_.list(storage.peers(), divides_);
  capture_.release();
}

void Saver::take(CheckpointStorage& storage, const CheckpointInfo& info, bool is_for_disk) {
  finish();
  const Clock::time_point began = Clock::now();
  const Taking taking = copy(storage, info, is_for_disk);
  const Capture::Result& taken = taking.taken;
  // The first one shows whether the ranks hold alike what they should, so it is waited for.
  if (may_overlap_ && taken.is_on_device && state_.overlaps()) {
    is_concluding_for_disk_ = is_for_disk;
    concluding_ = std::async(std::launch::async, &Saver::conclude, this, std::ref(storage), taking);
  } else {
    const bool is_concluded = conclude(storage, taking);
    if (taken.is_on_device) state_.end_device_copy();
    if (!is_concluded) return take(storage, info, is_for_disk);
  }
  const Clock::time_point now = Clock::now();
  detail::report_saving(now - began);
  // Taking memory happens once, and waiting for the disk is not the snapshot's doing.
  check_in_.note_snapshot(began + taken.waiting, now, is_for_disk, taken.comparing);
}

Saver::Taking Saver::copy(CheckpointStorage& storage, const CheckpointInfo& info,
                          bool is_for_disk) {
  Taking taking{info, is_for_disk};
  held_.reset();
  if (!storage.is_enabled()) {
    taking.taken.not_finite = state_.find_not_finite();
    return taking;
  }
  capture_.list(storage.peers(), divides_);
  const Saving saving;
  // The one slot that there is memory for is free again after the last save.
  if (!keeps_snapshots_) storage.wait_for_disk();
  is_saved_in_places_ = false;
  taking.taken = capture_.take(storage.client(), is_for_disk, options_.takes_memory);
  comparing_ += taking.taken.comparing;
  if (taking.taken.live_files.empty()) capture_.release();
  return taking;
}

/// Returns false if the snapshot must be taken again.
bool Saver::conclude(CheckpointStorage& storage, Taking taking) {
  using Judgement = CheckIn::Judgement;
  capture_.await_device(taking.taken);
  CheckIn::Copies& own = taking.taken.copies;
  own.steps = {taking.info.step, taking.info.step};
  if (const auto& tensor = taking.taken.not_finite) own.not_finite = {options_.job_rank, *tensor};
  // A step's lines must be in the file before a restart can go on from that step.
  const CheckIn::Copies all =
      ranks_.agree("a snapshot", taking.is_for_disk ? Tree::Wait::kForDisks : Tree::Wait::kForRanks,
                   own, state_.take_lines(/*all=*/false), std::identity());
  const Judgement judgement = check_in_.judge(all, taking.is_for_disk,
                                              all.are_whole && divides_ && state_.can_keep_apart());
  if (judgement == Judgement::kRefuseSteps) {
    throw InputError(
        strf("some ranks are after step {} and others after step {}, so their state was not "
             "saved; let every rank take as many steps, or use DistributedDataParallel.join",
             all.steps.least, all.steps.most));
  }
  if (judgement == Judgement::kRefuse) {
    throw NonFiniteError(
        strf("{} is not finite after step {} on rank {}; lower the learning rate or look for a "
             "bad sample. That state was not saved",
             state_.show(all.not_finite->tensor), taking.info.step, all.not_finite->rank),
        all.not_finite->rank);
  }
  if (judgement == Judgement::kDivideNothing) {
    divides_ = false;
    if (ranks_.tree().rank() == 0) {
      log_warning("the ranks' replicas differ after step ", taking.info.step,
                  ", so each rank saves all of its own. Unless you mean that, as in local SGD, "
                  "look for a forward pass that bypasses DDP, or a parameter that was frozen when "
                  "DDP was made");
    }
    return false;
  }
  may_overlap_ = !all.is_live;
  if (all.shortage) note_shortage(*all.shortage);
  if (judgement == Judgement::kKeep && all.is_live) return save_live(storage, std::move(taking));
  // Without an agent no restart could use it.
  const bool is_transient = !keeps_snapshots_ || !storage.has_agent();
  if (judgement == Judgement::kKeep)
    storage.client().submit(taking.info, taking.is_for_disk, is_transient);
  if (!taking.is_for_disk) return true;
  saved_fingerprint_.reset();
  is_saved_in_places_ = judgement == Judgement::kKeep;
  if (is_saved_in_places_ || !storage.is_enabled()) {
    saved_step_ = taking.info.step;
  } else {
    storage.note_not_taken();
  }
  return true;
}

void Saver::note_shortage(const std::string& reason) {
  if (!std::exchange(keeps_snapshots_, false) || ranks_.tree().rank() != 0) return;
  log_warning("cannot get memory for a snapshot: ", reason,
              ". From now on only checkpoints are kept, so a crash will cost ",
              options_.cost_of_crash,
              ". One that does not fit in memory is written while the training waits");
}

/// All ranks wait, so that none runs into the program's timeout for the one that has to.
bool Saver::save_live(CheckpointStorage& storage, Taking taking) {
  saved_fingerprint_ = capture_.fingerprint_of_taken();
  {
    const Saving saving;
    if (taking.taken.live_files.empty()) {
      storage.client().submit(taking.info, /*is_for_disk=*/true, /*is_transient=*/true);
      storage.wait_for_disk();
    } else {
      storage.client().save_live(taking.info, std::move(taking.taken.live_files));
      capture_.release();
    }
  }
  // Nothing is left to try again from, but the state itself.
  if (ranks_.any(ranks_.tree().rank() == 0 && storage.has_lost_last_save())) {
    saved_fingerprint_.reset();
  } else {
    saved_step_ = taking.info.step;
  }
  return true;
}

void Saver::finish() {
  if (!concluding_.valid()) return;
  const CheckingIn checking_in;
  if (!concluding_.get() && is_concluding_for_disk_) check_in_.owe_save();
  check_in_.note_delay(in_ticks(state_.end_device_copy()));
}

void Saver::hold(CheckpointStorage& storage, const CheckpointInfo& info) {
  held_step_ = info.step;
  if (info.step <= saved_step_ || !options_.takes_memory) return;
  Taking taking = copy(storage, info, /*is_for_disk=*/true);
  if (taking.taken.is_on_device) {
    capture_.await_device(taking.taken);
    state_.end_device_copy();
  }
  capture_.release();
  if (taking.taken.live_files.empty()) held_ = std::move(taking);
}

void Saver::take_for_disk(CheckpointStorage& storage, const CheckpointInfo& info) {
  finish();
  if (std::exchange(held_step_, {}) == info.step && info.step > saved_step_) {
    const Taking failed{info, true};
    conclude(storage, std::exchange(held_, {}).value_or(failed));
  }
  // A copy from a GPU can come to nothing, and the second try does not overlap.
  for (int tries = 0; tries < 2 && info.step > saved_step_; ++tries) {
    take(storage, info, /*is_for_disk=*/true);
    finish();
  }
}

std::int64_t Saver::wait_for_disk(CheckpointStorage& storage) {
  const Clock::time_point began = Clock::now();
  const Saving saving;
  const std::int64_t saved = storage.wait_for_disk();
  detail::report_saving(Clock::now() - began);
  return saved;
}

bool Saver::await_saves(CheckpointStorage& storage) {
  finish();
  wait_for_disk(storage);
  // Lines that were logged since the snapshot still need all ranks' values. The other nodes may
  // have missed the news that the home has the checkpoint.
  const bool is_lost = ranks_.tree().rank() == 0 && storage.has_lost_last_save();
  return !ranks_.any(is_lost, state_.take_lines(/*all=*/true));
}

void Saver::insist(CheckpointStorage& storage, const CheckpointInfo& info) {
  if (await_saves(storage)) return;
  const Clock::time_point end = Clock::now() + kTimeToSaveAgain;
  for (std::chrono::milliseconds pause(125); !ranks_.any(Clock::now() + pause >= end);
       pause = std::min(2 * pause, kBetweenSaves)) {
    {
      const Saving saving;
      std::this_thread::sleep_for(pause);
    }
    if (info.step > saved_step_) {
      take_for_disk(storage, info);
    } else {
      storage.save_last_snapshot();
    }
    if (await_saves(storage)) return;
  }
}

void Saver::remember_saved() {
  if (std::exchange(is_saved_in_places_, false))
    saved_fingerprint_ = capture_.fingerprint_of_taken();
}

bool Saver::has_changed(const CheckpointStorage& storage) {
  remember_saved();
  capture_.list(storage.peers(), divides_);
  const std::optional<std::uint64_t> now = capture_.fingerprint_of_state();
  capture_.release();
  return ranks_.any(!now || now != saved_fingerprint_);
}

void Saver::reset(std::int64_t saved_step) {
  saved_step_ = saved_step;
  is_saved_in_places_ = false;
  saved_fingerprint_.reset();
}

void Saver::let_go() {
  // Whatever it throws is no longer of use to the program.
  if (concluding_.valid()) std::exchange(concluding_, {}).wait();
  held_.reset();
  is_saved_in_places_ = false;
  state_.forget_slots();
}

}  // namespace dtrain::runtime
