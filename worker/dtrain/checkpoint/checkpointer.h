#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>

#include "dtrain/checkpoint/training_state.h"
#include "dtrain/error.h"
#include "dtrain/formats/checkpoint_folder.h"
#include "dtrain/runtime/stop_signals.h"

namespace dtrain {
namespace detail {
class Archive;
}

/// `checkpoints` in the run directory of `dtrain launch`, or else in the working directory.
fs::path default_checkpoint_folder();

struct CheckpointOptions {
  fs::path folder = default_checkpoint_folder();  ///< Only rank 0 uses it. Empty saves nothing.
  std::int64_t every_steps = 0;                   ///< For both, 0 is never.
  double every_seconds = 60;
  std::int64_t keep = 2;
  bool tracks_default_generators =
      true;            ///< Which threads share, so turn it off in one of several.
  std::string config;  ///< YAML, to be compared with the saved run's.
};

struct StepEnd {
  at::Tensor loss;        ///< This rank's, if it is to be watched. It is not read until a check-in.
  bool check_in = false;  ///< These two must be the same on every rank.
  bool save = false;
  /// Called on every rank at a check-in, before anything is saved, with the sum over the ranks of
  /// each step's loss since the last one. The time that it takes is not the step's. A score that
  /// it returns asks for a checkpoint, which stays for as long as it is the best.
  std::function<std::optional<Score>(std::span<const double> losses)> on_check_in;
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
  explicit Checkpointer(CheckpointOptions options = {}, Group group = world());
  ~Checkpointer();
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;

  /// Loads the latest good state, from any number of ranks, and returns its step; 0 if there is
  /// none. A collective. Throws InputError if it does not fit, or is of a newer format.
  std::int64_t restore();

  /// Every rank calls this after every step, counting from 1. It returns false, on all of them at
  /// the same step and with the state saved, when the job is to stop. Throws NonFiniteError, on all
  /// of them, before such a state could be saved and once earlier saves are on the disk. A save
  /// that fails is a warning.
  [[nodiscard]] bool after_step(std::int64_t step, const StepEnd& end = {});

  /// Saves the state of the last step, unless that is done, and waits until it is on the disk. A
  /// collective.
  void save();

  /// After a stop: 128 plus the signal, on a rank that got one; else 0.
  static int exit_status() { return detail::StopSignals::exit_status(); }

  /// On rank 0, waits for the disk and returns the step of the latest checkpoint there, or 0.
  std::int64_t saved_step();

 private:
  using Clock = std::chrono::steady_clock;

  struct Decision {
    bool stop = false;
    bool save = false;
    bool snapshot = false;
    std::vector<double> losses;
  };

  void note_step_time();
  std::int64_t steps_until_next_check_in() const;
  bool confer(const StepEnd& end, bool save_is_due);
  Decision check_in();
  [[noreturn]] void refuse_loss(std::int64_t step, double own_loss);
  void check_parameters();
  void wait_for_disk();
  void take_snapshot(bool to_disk, const std::optional<Score>& score);

  CheckpointOptions options_;
  Group group_;
  detail::StopSignals signals_;
  std::unique_ptr<detail::Archive> archive_;  // on rank 0
  std::int64_t step_ = 0;
  std::int64_t last_saved_ = 0;
  std::int64_t next_check_in_ = 0;
  std::vector<at::Tensor> losses_;
  double step_seconds_ = 0;
  Clock::time_point step_began_ = Clock::now();
  Clock::duration since_check_in_{};
  Clock::time_point saved_at_ = step_began_;
  Clock::time_point next_snapshot_ = step_began_;
  Clock::duration snapshot_pause_{};
  Clock::time_point echo_until_;
};

}  // namespace dtrain
