#pragma once

#include <memory>
#include <optional>
#include <source_location>

#include "dtrain/checkpoint/training_state.h"
#include "dtrain/error.h"
#include "dtrain/files.h"
#include "dtrain/score.h"

namespace dtrain {

/// `checkpoints` in the run directory of `dtrain launch`, or else in the working directory.
fs::path default_checkpoint_folder();

struct CheckpointOptions {
  /// It is on rank 0's node, and only rank 0's value counts. If it is empty, nothing is saved. The
  /// default stands for that folder or one beside it, whichever is this training's own.
  fs::path folder = default_checkpoint_folder();
  std::int64_t every_steps = 0;  ///< For both, 0 is never.
  double every_seconds = 60;
  std::int64_t keep = 2;
  std::int64_t keep_every = 0;  ///< Every such step is saved, and stays for good.
  /// The default generators are shared by all threads. With several trainers in one process, set
  /// this to false.
  bool tracks_default_generators = true;
  std::string config;  ///< YAML, to be compared with the saved run's.
  /// The folder is that of a config's run, which goes on whatever its command was.
  bool is_of_a_run = false;
};

struct StepEnd {
  at::Tensor loss;        ///< This rank's, if it is to be watched. It is not read until a check-in.
  bool check_in = false;  ///< These two must be the same on every rank.
  bool save = false;
};

/// Saves and restores what it tracks, exactly, and makes the ranks agree on when to save or stop.
///
///   for (auto step = checkpoints.restore() + 1; step <= steps; ++step) {
///     ...
///     if (!checkpoints.after_step(step, {.loss = loss})) return checkpoints.exit_status();
///   }
///   checkpoints.save();
///
/// Ranks check in with each other about 20 times a second, not at every step. While this object
/// lives, SIGTERM, SIGINT and SIGHUP mean "save and stop", and SIGUSR1 "save and go on".
class Checkpointer : public TrainingState {
 public:
  explicit Checkpointer(const CheckpointOptions& options = {}, const Group& group = world(),
                        std::source_location site = std::source_location::current());
  ~Checkpointer();
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;

  /// Whether there is state for `restore`, so that initial weights need not be loaded. A
  /// collective.
  bool can_restore();

  /// Loads the latest good state, from any number of ranks, and returns its step; 0 if there is
  /// none. A collective. Throws InputError if it does not fit, cannot be read or is of a newer
  /// format; no file has then changed.
  std::int64_t restore();

  /// These two are known after `restore`. The second is for a MetricsLog.
  const fs::path& folder() const;
  const fs::path& metrics_folder() const;

  /// Every rank calls this after every step, counting from 1. It returns false, on all of them at
  /// the same step and with the state saved, when the job is to stop. Throws NonFiniteError, on all
  /// of them, before such a state could be saved and once earlier saves are on the disk.
  [[nodiscard]] bool after_step(std::int64_t step, const StepEnd& end = {});

  /// `after_step` in two halves, for a loop that logs or evaluates between them. If the ranks check
  /// in, the first returns each step's loss since the last time, summed over the ranks; else
  /// nothing. A `score` asks for a checkpoint, which stays for as long as it is the best. The time
  /// between the two calls is not the step's. All arguments but `loss` must be the same on every
  /// rank.
  std::vector<double> end_step(std::int64_t step, const at::Tensor& loss = {},
                               bool must_check_in = false);
  [[nodiscard]] bool save_if_due(bool must_save = false, const std::optional<Score>& score = {});

  /// Saves the state of the last step, unless that is done, and waits until it is on the disk. If
  /// it fails for 20 s, the job will fail at its end. A collective.
  void save_last_step();

  /// The same. If that step was saved before and the state has changed since, as when it holds
  /// averaged weights, that goes to the folder `after-loop`, from which no restart goes on.
  void save();

  /// After a stop: 128 plus the signal, on a rank that got one; else 0.
  static int exit_status();

  /// Waits for the disk, and returns the step of the latest checkpoint there, or 0.
  std::int64_t saved_step();

 private:
  struct Parts;

  std::unique_ptr<Parts> parts_;
};

}  // namespace dtrain
