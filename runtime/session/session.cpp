#include "runtime/session/session.h"

#include <algorithm>

#include "dtrain/log/logger.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/rank/environment.h"
#include "runtime/rank/progress.h"

namespace dtrain::runtime {
namespace {

std::string cost_of_crash(const CheckIn::Options& pace) {
  if (pace.every_steps > 0) return "up to " + count_of(pace.every_steps, "step");
  if (pace.every_seconds > 0)
    return strf("up to {} of training", format_seconds(pace.every_seconds));
  return "all the training since the program last saved";
}

}  // namespace

Session::Session(Options options, State& state)
    : options_(std::move(options)), state_(state), check_in_(options_.pace, Clock::now()) {}

Session::~Session() {
  if (std::uncaught_exceptions() > 0) {
    leave();
  } else {
    close(/*is_finished=*/true);
  }
}

Ranks& Session::ranks() { return ranks_ ? *ranks_ : ranks_.emplace(options_.ranks, state_); }

std::optional<std::set<std::string>> Session::unite(const std::set<std::string>& names) {
  return ranks().unite(names);
}

void Session::make_claim() {
  ClaimRequest request{options_.folder.value_or(""), options_.has_metrics, ranks().keeper(),
                       ranks_->recall()};
  request.fits = [this](const fs::path& folder) {
    try {
      const fs::path path = CheckpointFolder(folder).list().at(0).path;
      return state_.fits({open_checkpoint(path), std::make_unique<LocalFiles>(path)},
                         name_of_checkpoint(path));
    } catch (const std::exception&) {
      return true;  // the restore says what is wrong
    }
  };
  try {
    claim_ = wire::decode<Claim>(ranks_->on_rank_0([&] {
      if (!options_.folder) return wire::encode(Claim{});
      request.training = state_.identify();
      return wire::encode(own_claim_.emplace(request).claim());
    }));
  } catch (const InputError&) {
    ranks_->report_refusal();
    throw;
  }
  const bool takes_memory =
      options_.takes_snapshots && value_of(current_environment(), kNoSnapshotsVariable).empty();
  saver_.emplace(state_, *ranks_, check_in_,
                 Saver::Options{options_.job_rank, takes_memory, cost_of_crash(options_.pace)});
}

std::unique_ptr<CheckpointStorage> Session::open(const fs::path& folder, Retention keep) {
  SnapshotClient::Home home{folder, keep, claim_.metrics, claim_.owner.launch.id};
  // The lock is in the training's own folder, and only that folder's series holds it.
  if (folder == claim_.folder)
    home.lock = ranks_->on_rank_0([this] { return own_claim_ ? own_claim_->lock().native() : ""; });
  return std::make_unique<CheckpointStorage>(ranks_->tree(), ranks_->address(), home,
                                             options_.config);
}

CheckpointStorage& Session::storage() {
  if (!saver_) make_claim();
  if (!storage_) storage_ = open(claim_.folder, {options_.keep, options_.pace.keep_every});
  return *storage_;
}

void Session::record_owner() {
  is_recorded_ = true;
  if (own_claim_) own_claim_->record(claim_.owner);
  if (storage_->is_enabled() && storage_->peers().index == 0)
    ranks_->remember(claim_.folder, claim_.owner);
}

bool Session::holds_state() { return storage().holds_state(); }

std::int64_t Session::restore() {
  // What the storage knows of the latest snapshot is from when it was opened.
  if (is_storage_used_) close_storage(/*is_left=*/false);
  CheckpointStorage& kept = storage();
  // Reading may take as long as the disk needs, and is not a hang.
  own_slot().phase = Phase::kStarting;
  is_storage_used_ = true;
  const auto restored = kept.restore(std::bind_front(&State::load, &state_));
  const std::int64_t step = restored ? restored->info.step : 0;
  saver_->reset(restored && restored->is_saved ? step : 0);
  is_left_by_break_ = false;
  check_in_.go_on_after(step);
  check_in_.forget_stop();
  if (!is_recorded_) {
    if (restored) timer_.restore(restored->info.step_seconds);
    if (claim_.last_owner)
      claim_.owner.breaks = breaks_to_repeat(*claim_.last_owner, claim_.owner.launch, step);
    breaks_to_repeat_ = claim_.owner.breaks;
    record_owner();
  }
  timer_.begin_step();
  return step;
}

void Session::catch_signals() {
  if (!signals_) signals_.emplace();
}

void Session::begin_steps(std::int64_t step) {
  if (!storage_) check_in_.forget_stop();
  storage();
  catch_signals();
  check_in_.go_on_after(step);
  if (own_slot().first_step == 0) own_slot().first_step = step + 1;
  own_slot().phase = Phase::kWaiting;
  report_step(step + 1);
  timer_.begin_step();
}

bool Session::end_step(std::int64_t step) {
  decision_.reset();
  is_left_by_break_ = false;
  is_check_in_due_ = check_in_.end_step(step, timer_.end_step());
  return is_check_in_due_;
}

bool Session::any(bool condition) {
  storage();
  saver_->finish();
  return ranks_->any(condition);
}

CheckIn::Decision Session::check_in(CheckIn::Place place, bool has_left) {
  CheckpointStorage& kept = storage();
  saver_->finish();
  is_storage_used_ = true;
  if (std::exchange(claim_.owner.is_finished, false) || !is_recorded_) record_owner();
  const Clock::time_point began = Clock::now();
  const CheckIn::Vote vote =
      check_in_.vote({.stop_signal = StopSignals::pending(),
                      .is_asked_to_save = signals_ && signals_->take_request_to_save(),
                      .can_snapshot = kept.can_snapshot() && saver_->keeps_snapshots(),
                      .is_busy = kept.is_busy(),
                      .place = place,
                      .any_has_left = has_left},
                     began);
  decision_ = ranks_->agree(
      "the check-in", Tree::Wait::kForRanks, vote, state_.take_lines(/*all=*/false),
      [this](const CheckIn::Vote& all) { return check_in_.decide(all, Clock::now()); });
  check_in_.adopt(*decision_, began);
  // One that the program has asked for is the program's own cost.
  check_in_.note_check_in(is_check_in_due_ ? Clock::now() - began : Clock::duration());
  detail::report_saving(std::chrono::nanoseconds(decision_->nanoseconds));
  return *decision_;
}

bool Session::act(bool must_save, const std::optional<Score>& score) {
  const CheckIn::Decision decision = std::exchange(decision_, std::nullopt).value();
  const bool is_for_disk = must_save || score || decision.save;
  if (is_for_disk || decision.snapshot) {
    saver_->take(storage(), info_of(step(), score), is_for_disk);
  } else if (!decision.is_postponed) {
    saver_->try_out(storage());
  }
  if (decision.is_overdue && options_.ranks.rank == 0) {
    log_warning(
        "for five minutes the loop has come to no place from which a restart could go on, so "
        "nothing has been saved. Such a place follows an update of a tracked optimizer");
  }
  if (decision.stop_signal != 0) StopSignals::note_obeyed();
  if (decision.is_postponed) {
    // The job may be ended before it comes to a better place.
    const bool is_first = decision.is_stop_pending && !std::exchange(has_saved_for_stop_, true);
    if (is_first || decision.stop_signal != 0) save_last_snapshot();
  } else if (decision.stop_signal != 0) {
    save();
  }
  timer_.begin_step();
  return decision.stop_signal == 0;
}

CheckpointInfo Session::info_of(std::int64_t step, const std::optional<Score>& score) const {
  return {step, options_.ranks.size, timer_.total_seconds(), score};
}

void Session::save() {
  CheckpointStorage& kept = storage();
  saver_->take_for_disk(kept, info_of(step()));
  saver_->insist(kept, info_of(step()));
}

void Session::finish() {
  CheckpointStorage& kept = storage();
  saver_->take_for_disk(kept, info_of(step()));
  saver_->remember_saved();  // while the disk is busy
  saver_->insist(kept, info_of(step()));
  close(/*is_finished=*/true);
}

void Session::save_within(std::int64_t step) {
  CheckpointStorage& kept = storage();
  saver_->take(kept, info_of(step), /*is_for_disk=*/true);
  saver_->await_saves(kept);
  // The rest of the step may change more, so its end is still to be saved.
  saver_->reset(std::min(saver_->saved_step(), step - 1));
}

void Session::save_what_is_there() {
  const bool was_closed = !storage_;
  CheckpointStorage& kept = storage();
  saver_->finish();
  const bool was_taken = step() > 0 && (is_left_by_break_ || step() == saver_->saved_step());
  // A stop has just saved, and has no time for more.
  if (stop_signal() == 0) {
    save();
    if (was_taken && kept.is_enabled() && saver_->has_changed(kept)) save_apart();
  }
  if (was_closed) close_storage(/*is_left=*/false);
}

void Session::save_apart() {
  storage();
  saver_->finish();
  const auto apart = open(claim_.folder / kAfterLoopName, {});
  const std::int64_t saved = saver_->saved_step();
  saver_->reset(0);
  try {
    saver_->take_for_disk(*apart, info_of(step()));
    saver_->insist(*apart, info_of(step()));
  } catch (const std::exception&) {
    saver_->let_go();
    saver_->reset(saved);
    throw;
  }
  saver_->remember_saved();
  saver_->let_go();
  // No restart could go on from that.
  if (saved != step()) saver_->reset(saved);
}

std::int64_t Session::save_last_snapshot() {
  if (!storage_) return saver_ ? saver_->saved_step() : 0;
  saver_->finish();
  // Without an agent the ranks write a checkpoint together, and they keep no other snapshots.
  if (storage_->has_agent()) storage_->save_last_snapshot();
  return wait_for_disk();
}

std::int64_t Session::wait_for_disk() { return storage_ ? Saver::wait_for_disk(*storage_) : 0; }

void Session::note_break(const std::string& place, std::int64_t step) {
  if (step > this->step()) end_step(step);
  is_left_by_break_ = true;
  saver_->finish();
  if (!place.empty()) {
    claim_.owner.breaks.push_back({place, step});
    claim_.owner.is_finished = true;
    record_owner();
  }
  saver_->hold(*storage_, info_of(step));
}

std::optional<std::int64_t> Session::repeats_break(const std::string& place) {
  const std::string first = ranks_->tree().broadcast(place);
  const auto found = std::ranges::find(breaks_to_repeat_, first, &Break::place);
  if (found == breaks_to_repeat_.end()) return std::nullopt;
  const std::int64_t step = found->step;
  breaks_to_repeat_.erase(breaks_to_repeat_.begin(), std::next(found));
  return step;
}

void Session::close_storage(bool is_left) {
  if (!storage_) return;
  saver_->let_go();
  const bool is_left_to_agent = is_left && storage_->has_agent();
  if (is_left_to_agent) storage_->leave_to_agent();
  storage_.reset();
  is_storage_used_ = false;
  if (own_claim_) is_left_to_agent ? own_claim_->leave_lock() : own_claim_->unlock();
}

void Session::close(bool is_finished) {
  is_finished = is_finished && storage_ && is_recorded_ && stop_signal() == 0;
  if (is_finished && !std::exchange(claim_.owner.is_finished, true)) record_owner();
  close_storage(/*is_left=*/false);
  if (own_claim_ && stop_signal() != 0) own_claim_->offer_again();
  release_signals();
}

void Session::leave() {
  close_storage(/*is_left=*/true);
  release_signals();
}

void Session::forget() {
  release_signals();
  if (ranks_) ranks_->tree().forget();
}

}  // namespace dtrain::runtime
