#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace dtrain::runtime {

/// When the ranks check in with each other, and what they then do. It does no I/O and reads no
/// clock.
///
/// Each rank votes, rank 0 decides from the merged votes, and all adopt its decision. If that asks
/// for a snapshot, each says how its copy went, and all judge the merged results alike.
class CheckIn {
 public:
  using Time = std::chrono::steady_clock::time_point;
  using Duration = Time::duration;

  struct Options {
    std::int64_t every_steps = 0;  ///< For both, 0 is never.
    double every_seconds = 0;
    double snapshot_share = 1.0 / 150;  ///< Of the time, at most.
    /// The program checks its loss, which names the step at which things went wrong. So a weight
    /// that is not finite only ends the job when it is about to be saved.
    bool watches_loss = false;
    std::int64_t keep_every = 0;  ///< Like `every_steps`, for the checkpoints that stay.
  };

  /// Where a rank is in its loop. Of several, the last in this list counts.
  enum class Place {
    kGood,       ///< A restart could go on from here.
    kEndOfPass,  ///< Not from here, but the rank will check in again when its next pass begins.
    kBad,
  };

  /// The least and the most of the ranks' steps.
  struct Steps {
    void merge(const Steps& other);

    std::int64_t least = 0;
    std::int64_t most = 0;
  };

  struct Vote {
    void merge(const Vote& other);

    int stop_signal = 0;
    bool is_asked_to_save = false;
    /// It has a free slot, in memory that a restart would find.
    bool can_snapshot = false;
    /// A save would have to wait for the one before.
    bool is_busy = false;
    /// Of the last check-in. The rank that came last did not wait, so the least is the true cost.
    std::int64_t nanoseconds = 0;
    Place place = Place::kGood;
    bool all_end_pass = false;
    /// A rank that has run out of data votes again and again, until all have.
    bool any_has_left = false;
    bool all_have_left = false;
    Steps steps;
  };

  struct Decision {
    int stop_signal = 0;
    bool save = false;
    bool snapshot = false;
    bool was_asked_to_save = false;
    std::int64_t steps_to_next = 1;
    std::int64_t nanoseconds = 0;
    /// Nothing is taken here. A stop then has only the last snapshot to save.
    bool is_postponed = false;
    bool is_save_owed = false;
    bool is_stop_pending = false;
    bool checks_in_at_next_pass = false;
    /// It is set once, when there has been no good place for a long time.
    bool is_overdue = false;
    /// The step of all ranks, once they have all left their loops.
    std::optional<std::int64_t> common_step;
  };

  /// How the ranks' copies went.
  struct Copies {
    struct NotFinite {
      int rank = 0;
      std::string tensor;
    };

    void merge(const Copies& other);

    bool are_whole = false;
    /// A checksum of what the ranks take to be on every rank. Nothing if they disagree.
    std::optional<std::uint32_t> alike;
    std::optional<NotFinite> not_finite;  ///< Of the lowest rank that has one.
    std::uint64_t balance = 0;            ///< See `Share::Copied`.
    Steps steps;
    /// Why a rank cannot have the memory for two snapshots.
    std::optional<std::string> shortage;
    bool is_live = false;  ///< A rank has made no copy, and waits while its state is written.
  };

  enum class Judgement { kKeep, kDrop, kDivideNothing, kRefuse, kRefuseSteps };

  CheckIn(const Options& options, Time now)
      : options_(options), saved_at_(now), next_snapshot_(now) {}

  /// The last step that has ended.
  std::int64_t step() const { return step_; }
  /// Goes on after `step`, which was restored or which a framework has reached by itself.
  void go_on_after(std::int64_t step) { step_ = step; }

  /// Returns whether the ranks are to check in.
  bool end_step(std::int64_t step, Duration time);

  /// The next good place is to be saved.
  void owe_save() { is_save_owed_ = true; }

  /// Fills in what it knows, and leaves out a request to save that has been served.
  Vote vote(Vote own, Time now);
  Decision decide(const Vote& all, Time now);
  void adopt(const Decision& decision, Time now);

  /// `may_keep_apart` says that each rank could save all of its own, which it does not yet.
  Judgement judge(const Copies& all, bool is_for_disk, bool may_keep_apart) const;

  /// The signal on which the ranks have agreed to stop, or 0.
  int stop_signal() const { return stop_signal_; }
  void forget_stop();

  /// The ranks stood still from `began` to `ended` to copy their state. Of that, `comparing` went
  /// into fingerprints, which may add half as much again to the snapshots' share.
  void note_snapshot(Time began, Time ended, bool is_for_disk, Duration comparing = {});
  /// Snapshots have cost this much more, as when a copy from a GPU holds up the next update.
  void note_delay(Duration time);
  /// Where a check-in is costly, it is counted with the snapshots, and the next comes later.
  void note_check_in(Duration time) { own_cost_ = time; }
  /// What it cost just to count the steps since the last check-in. This comes before `vote`.
  void note_counting(Duration time);

 private:
  std::int64_t steps_until_next_check_in() const;
  Decision postpone(Decision wanted, const Vote& all, Time now);

  Options options_;
  std::int64_t step_ = 0;
  bool is_save_due_ = false;
  bool is_save_owed_ = false;
  int stop_signal_ = 0;
  std::optional<Time> stop_pending_since_;
  std::optional<Time> postponed_since_;
  std::optional<Time> last_snapshot_;
  bool was_overdue_ = false;
  std::int64_t next_check_in_ = 0;
  std::int64_t steps_since_check_in_ = 0;
  Duration time_since_check_in_{};
  Time saved_at_;
  Time next_snapshot_;
  Duration last_cost_{};
  Duration own_cost_{};
  Duration check_in_cost_{};
  bool has_asked_to_save_ = false;
  Time ignores_requests_until_;
};

}  // namespace dtrain::runtime
