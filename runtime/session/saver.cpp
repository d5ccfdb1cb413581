#include "runtime/session/saver.h"

#include <algorithm>

#include "dtrain/log/logger.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/text.h"
#include "runtime/progress.h"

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

Share::Memory Saver::list(const CheckpointStorage& storage) {
  auto [tensors, memory] = state_.list(divides_);
  if (tensors && (!share_ || *tensors != share_->tensors())) {
    state_.forget_slots();
    share_.emplace(std::move(*tensors), storage.peers());
  }
  return memory;
}

void Saver::try_out(const CheckpointStorage& storage) {
  if (share_ || !storage.is_enabled()) return;
  list(storage);
  state_.release();
}

void Saver::take(CheckpointStorage& storage, const CheckpointInfo& info, bool is_for_disk) {
  finish();
  const Clock::time_point began = Clock::now();
  const Taking taking = copy(storage, info, is_for_disk);
  // The first one shows whether the ranks hold alike what they should, so it is waited for.
  if (has_agreed_ && taking.is_on_device && state_.overlaps()) {
    is_concluding_for_disk_ = is_for_disk;
    concluding_ = std::async(std::launch::async, &Saver::conclude, this, std::ref(storage), taking);
  } else if (!conclude(storage, taking)) {
    return take(storage, info, is_for_disk);
  } else if (taking.is_on_device) {
    state_.end_device_copy();
  }
  const Clock::time_point now = Clock::now();
  detail::report_saving(now - began);
  // Mapping a slot happens once, and waiting for the disk is not the snapshot's doing.
  check_in_.note_snapshot(began + taking.setting_up, now, is_for_disk, taking.comparing);
}

Saver::Taking Saver::copy(CheckpointStorage& storage, const CheckpointInfo& info,
                          bool is_for_disk) {
  Taking taking{info, is_for_disk, {.alike = 0}};
  std::optional<std::string> not_finite;
  held_.reset();
  if (storage.is_enabled()) {
    const Share::Memory memory = list(storage);
    const Saving saving;
    const Clock::time_point began = Clock::now();
    is_saved_in_places_ = false;
    const auto places = storage.begin(share_->pieces(), info.step, is_for_disk);
    taking.setting_up = Clock::now() - began;
    taking.copies = {places.has_value(), share_->alike()};
    if (is_for_disk) not_finite = share_->check_the_rest(memory);
    if (places) {
      places_ = *places;
      taking.is_on_device = std::ranges::count(memory, nullptr) > 0;
      if (taking.is_on_device) {
        taking.setting_up +=
            in_ticks(state_.begin_device_copy(*share_, places_, storage.slot_memory()));
      }
      const Share::Copied copied = share_->copy(memory, places_);
      if (!not_finite) not_finite = copied.not_finite;
      taking.copies.balance = copied.balance;
      comparing_ += taking.comparing = copied.comparing;
    }
    state_.release();
  } else {
    not_finite = state_.find_not_finite();
  }
  if (not_finite) taking.copies.not_finite = {job_rank_, *not_finite};
  return taking;
}

void Saver::await_device(Taking& taking) {
  if (!std::exchange(taking.is_on_device, false)) return;
  const auto [not_finite, is_whole, balance] = state_.await_device_copy();
  taking.copies.balance += balance;
  taking.copies.are_whole = is_whole;
  if (not_finite && !taking.copies.not_finite) taking.copies.not_finite = {job_rank_, *not_finite};
}

/// Returns false if the snapshot must be taken again.
bool Saver::conclude(CheckpointStorage& storage, Taking taking) {
  using Judgement = CheckIn::Judgement;
  await_device(taking);
  taking.copies.steps = {taking.info.step, taking.info.step};
  // A step's lines must be in the file before a restart can go on from that step.
  const CheckIn::Copies all =
      ranks_.agree("a snapshot", taking.is_for_disk ? Tree::Wait::kForDisks : Tree::Wait::kForRanks,
                   taking.copies, state_.take_lines(/*all=*/false), std::identity());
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
  has_agreed_ = true;
  if (judgement == Judgement::kKeep) storage.submit(taking.info, taking.is_for_disk);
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

void Saver::finish() {
  if (!concluding_.valid()) return;
  const CheckingIn checking_in;
  if (!concluding_.get() && is_concluding_for_disk_) check_in_.owe_save();
  check_in_.note_delay(in_ticks(state_.end_device_copy()));
}

void Saver::hold(CheckpointStorage& storage, const CheckpointInfo& info) {
  held_step_ = info.step;
  if (info.step <= saved_step_) return;
  Taking taking = copy(storage, info, /*is_for_disk=*/true);
  if (taking.is_on_device) {
    await_device(taking);
    state_.end_device_copy();
  }
  held_ = std::move(taking);
}

void Saver::take_for_disk(CheckpointStorage& storage, const CheckpointInfo& info) {
  finish();
  if (std::exchange(held_step_, {}) == info.step && info.step > saved_step_) {
    const Taking failed{info, true, {.alike = share_ ? share_->alike() : 0}};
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
  if (std::exchange(is_saved_in_places_, false)) saved_fingerprint_ = Share::fingerprint(places_);
}

bool Saver::has_changed(const CheckpointStorage& storage) {
  remember_saved();
  const Share::Memory memory = list(storage);
  const std::optional<std::uint64_t> now = share_->fingerprint(memory);
  state_.release();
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
