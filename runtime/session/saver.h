#pragma once

#include <future>

#include "runtime/session/capture.h"
#include "runtime/session/ranks.h"

namespace dtrain::runtime {

/// Takes a session's snapshots, and sees those that are meant for the disk get there. Each rank
/// copies its share, and all then agree on whether the copies are good.
///
/// Unless a method says otherwise it is a collective.
class Saver {
 public:
  struct Options {
    int job_rank = 0;  ///< For messages.
    bool takes_memory = true;
    std::string cost_of_crash;  ///< Without snapshots, as in "up to 60 s of training".
  };

  /// All three must outlive it.
  Saver(State& state, Ranks& ranks, CheckIn& check_in, Options options)
      : state_(state),
        ranks_(ranks),
        check_in_(check_in),
        options_(std::move(options)),
        capture_(state),
        keeps_snapshots_(options_.takes_memory) {}

  /// Otherwise it takes only those that are meant for the disk. It is no collective.
  bool keeps_snapshots() const { return keeps_snapshots_; }

  /// Refuses what cannot be stored now, and not at the end of the run. It does so only once.
  void try_out(const CheckpointStorage& storage);

  /// A copy from a GPU goes on in the background, until `finish`.
  void take(CheckpointStorage& storage, const CheckpointInfo& info, bool is_for_disk);
  /// This must come before any other use of the ranks.
  void finish();

  /// Makes only this rank's copy, for a later `take_for_disk` of that step. It is no collective.
  void hold(CheckpointStorage& storage, const CheckpointInfo& info);
  /// Sends that step to the disk, unless it is there or on its way.
  void take_for_disk(CheckpointStorage& storage, const CheckpointInfo& info);
  /// Waits for the disk, and returns whether the last save has got there.
  bool await_saves(CheckpointStorage& storage);
  /// The same, but a save that has failed is tried again for some time.
  void insist(CheckpointStorage& storage, const CheckpointInfo& info);
  /// Waits for the disk, and returns the step of the latest checkpoint there. It is no collective.
  static std::int64_t wait_for_disk(CheckpointStorage& storage);

  /// Whether any rank's state may differ from that which was last sent to the disk.
  bool has_changed(const CheckpointStorage& storage);
  /// Notes what that needs, while the slot is still there. It is no collective.
  void remember_saved();

  /// These are no collectives either. The step is the last that is on the disk, or on its way.
  std::int64_t saved_step() const { return saved_step_; }
  void reset(std::int64_t saved_step);
  /// All the time that has gone into comparing replicas.
  std::chrono::duration<double> comparing() const { return comparing_; }
  /// The storage is about to go, and its slots with it.
  void let_go();

 private:
  using Clock = std::chrono::steady_clock;

  /// A snapshot between its copy and the ranks' agreement.
  struct Taking {
    CheckpointInfo info;
    bool is_for_disk = false;
    Capture::Result taken;
  };

  Taking copy(CheckpointStorage& storage, const CheckpointInfo& info, bool is_for_disk);
  bool conclude(CheckpointStorage& storage, Taking taking);
  void note_shortage(const std::string& reason);
  bool save_live(CheckpointStorage& storage, Taking taking);

  State& state_;
  Ranks& ranks_;
  CheckIn& check_in_;
  Options options_;
  Capture capture_;
  bool keeps_snapshots_;
  bool divides_ = true;
  bool may_overlap_ = false;
  std::optional<Taking> held_;
  std::optional<std::int64_t> held_step_;  // It is set even if the copy has failed.
  std::int64_t saved_step_ = 0;
  bool is_saved_in_places_ = false;
  std::optional<std::uint64_t> saved_fingerprint_;
  std::future<bool> concluding_;
  bool is_concluding_for_disk_ = false;
  Clock::duration comparing_{};
};

}  // namespace dtrain::runtime
