#pragma once

#include <set>

#include "runtime/session/claim.h"
#include "runtime/session/saver.h"
#include "runtime/session/step_timer.h"
#include "runtime/session/stop_signals.h"

namespace dtrain::runtime {

/// One training's folder, check-ins, snapshots and saves, for the Checkpointers of C++ and Python.
/// It carries out what CheckIn decides.
///
/// Unless a method says otherwise it is a collective. Those throw LostRank, and NonFiniteError
/// before such a state could be saved.
class Session {
 public:
  struct Options {
    Tree::Options ranks;
    int job_rank = 0;  ///< For messages, since the ranks may be only some of the job's.
    /// Rank 0's counts. Nothing is stored without one, and an empty one stands for the default.
    std::optional<fs::path> folder;
    bool has_metrics = true;
    std::int64_t keep = 2;
    std::string config;
    CheckIn::Options pace;
    /// Without them it takes no memory. `--no-snapshots` overrules this.
    bool takes_snapshots = true;
  };

  /// It is no collective. `state` must outlive it.
  Session(Options options, State& state);
  /// Closes as `leave` does if an exception is on its way, and else as `close` does.
  ~Session();
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  /// Whether `restore` would find something.
  bool holds_state();
  /// Loads the latest good state, and returns its step, or 0. Throws InputError if it is refused.
  std::int64_t restore();

  /// These are no collectives. The claim is there once one of the two calls above has returned.
  const Claim& claim() const { return claim_; }
  std::int64_t step() const { return check_in_.step(); }
  double comparing_seconds() const { return saver_ ? saver_->comparing().count() : 0; }
  int stop_signal() const { return check_in_.stop_signal(); }

  /// Nor are these. Between the two, the signals that ask for a stop or a save are only noted.
  void catch_signals();
  void release_signals() { signals_.reset(); }

  /// The next step begins now, and follows `step`.
  void begin_steps(std::int64_t step);
  /// Returns whether the ranks are to check in. This and the next are no collectives.
  bool end_step(std::int64_t step);
  void note_counting(CheckIn::Duration time) { check_in_.note_counting(time); }
  void owe_save() { check_in_.owe_save(); }

  /// All the names that any rank gives, unless all ranks give the same.
  std::optional<std::set<std::string>> unite(const std::set<std::string>& names);

  /// Whether `condition` holds on any rank.
  bool any(bool condition);

  /// The two halves of a check-in. The second takes any snapshot, and returns false, with the state
  /// saved, when the job is to stop.
  CheckIn::Decision check_in(CheckIn::Place place = CheckIn::Place::kGood, bool has_left = false);
  bool act(bool must_save, const std::optional<Score>& score = {});
  bool has_checked_in() const { return decision_.has_value(); }

  /// Saves the last step that has ended, unless that is done, and waits for the disk. A save that
  /// fails is tried again for 20 s, and then fails the job at its end.
  void save();
  /// The same at the end of the loop. It then closes.
  void finish();
  /// Saves the step under way, whose work is done, and waits for the disk.
  void save_within(std::int64_t step);
  /// As `save`. If the state has changed since that step's was taken, it is saved apart, for
  /// readers only.
  void save_what_is_there();
  /// Saves the state for readers only, whatever it is.
  void save_apart();
  /// For a step that was cut short: saves the last snapshot, and returns the step that is on the
  /// disk. It is no collective.
  std::int64_t save_last_snapshot();
  /// Waits for the disk, and returns the step of the latest checkpoint there. It is no collective.
  std::int64_t wait_for_disk();

  /// The program has left its loop with `break`, after `step`. This keeps a copy of the state for a
  /// later save, and is no collective. A restart leaves the loop at `place` too, unless that is
  /// empty.
  void note_break(const std::string& place, std::int64_t step);
  /// Whether the program left the loop at `place` on its way to the restored step, and when.
  std::optional<std::int64_t> repeats_break(const std::string& place);
  bool has_breaks_to_repeat() const { return !breaks_to_repeat_.empty(); }

  /// Waits for the saves, and gives up the folder and the signals. Later calls take them again.
  void close(bool is_finished);
  /// The rank may be failing, so the memory, the lock and any save are left to the agent.
  void leave();
  /// For a forked child, which must neither ignore SIGTERM nor hide its parent's death.
  void forget();

 private:
  using Clock = std::chrono::steady_clock;

  Ranks& ranks();
  void make_claim();
  CheckpointStorage& storage();
  std::unique_ptr<CheckpointStorage> open(const fs::path& folder, Retention keep);
  void record_owner();
  CheckpointInfo info_of(std::int64_t step, const std::optional<Score>& score = {}) const;
  void close_storage(bool is_left);

  Options options_;
  State& state_;
  CheckIn check_in_;
  StepTimer timer_;
  std::optional<StopSignals> signals_;
  std::optional<Ranks> ranks_;
  std::optional<Saver> saver_;  // once a folder is claimed

  std::optional<FolderClaim> own_claim_;  // on rank 0
  Claim claim_;
  bool is_recorded_ = false;
  std::vector<Break> breaks_to_repeat_;

  std::unique_ptr<CheckpointStorage> storage_;
  bool is_storage_used_ = false;
  std::optional<CheckIn::Decision> decision_;
  bool is_check_in_due_ = false;
  bool is_left_by_break_ = false;
  bool has_saved_for_stop_ = false;
};

}  // namespace dtrain::runtime
