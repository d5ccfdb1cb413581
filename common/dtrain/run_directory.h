#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dtrain/files.h"

namespace dtrain {

/// Where ours goes when a file of the user's has the name `usual`: "metrics.dtrain.jsonl".
fs::path other_place(const fs::path& usual);
/// That place if it is in use, and else `usual`.
fs::path own_place(const fs::path& usual);

/// The link to the best checkpoint of a checkpoint folder.
inline fs::path best_in(const fs::path& checkpoints) { return own_place(checkpoints / "best"); }

/// Where a run keeps its files. docs/reference/run-directory.md describes the format.
class RunDirectory {
 public:
  static constexpr int kFormatVersion = 1;

  /// The name of a temporary one, as mkdtemp takes it.
  static constexpr std::string_view kTemporaryName = "dtrain-XXXXXX";

  /// Names a directory without touching it.
  explicit RunDirectory(const fs::path& root) : root_(fs::absolute(root)) {}

  /// `runs/<name>-<local time>`.
  static fs::path default_path(const std::string& name);

  /// Creates `root` if need be and claims it. Throws InputError if it holds a run, or any file
  /// that a run would replace. Of two jobs that race for it, one wins.
  static RunDirectory claim(const fs::path& root);

  /// Creates and claims `default_path(name)`, with a numeric suffix if that is taken.
  static RunDirectory claim_default(const std::string& name);

  /// Claims `root` to continue the run in it, or to begin one if it has none. Throws InputError if
  /// another job has it, or if a later release wrote it.
  static RunDirectory reclaim(const fs::path& root);

  /// Throws what `reclaim` would for another job or a later release, without touching anything.
  void check_can_be_reclaimed() const;

  /// These two throw std::system_error if the directory cannot be read. Results are what the worker
  /// writes: metrics, checkpoints and weights.
  bool holds_a_run() const;
  bool holds_results() const;

  /// Throws InputError if the worker would start from step 0 over what the run has achieved. Only a
  /// run that was cut off before its first checkpoint may, and then this returns a note saying so.
  std::optional<std::string> check_resuming_loses_nothing(bool uses_checkpoints = true) const;

  /// Whether a job has claimed it. A claim lasts as long as its RunDirectory, or its process.
  bool is_in_use() const;

  /// Frees it of a claim whose job is known to be dead. Throws std::system_error.
  void break_claim() const;

  const fs::path& root() const { return root_; }
  fs::path config() const { return root_ / "config.yaml"; }
  fs::path command() const { return root_ / "command.yaml"; }
  fs::path id() const { return root_ / "run.id"; }
  fs::path torchscript() const { return root_ / "model.torchscript"; }
  fs::path events() const { return root_ / "events.jsonl"; }
  fs::path metrics() const { return own_place(root_ / "metrics.jsonl"); }
  fs::path throughput() const { return root_ / "throughput.jsonl"; }
  fs::path summary() const { return root_ / "summary.json"; }
  fs::path model() const { return root_ / "model.safetensors"; }
  fs::path description() const { return root_ / "model.json"; }
  fs::path gpt_config() const { return root_ / "config.json"; }
  fs::path folds() const { return root_ / "folds.json"; }
  fs::path console() const { return root_ / "console.log"; }
  fs::path logs() const { return root_ / "logs"; }
  fs::path checkpoints() const { return root_ / "checkpoints"; }
  fs::path copies() const { return root_ / "copies"; }
  fs::path outbox() const { return root_ / ".dtrain-outbox"; }
  fs::path tracking() const { return root_ / "tracking"; }
  fs::path mirror() const { return root_ / "mirror.json"; }
  fs::path fork() const { return root_ / "fork.json"; }
  fs::path tensorboard() const { return root_ / "tensorboard"; }

  /// One of the Checkpointers that the run's program has made.
  struct Training {
    fs::path folder;
    fs::path metrics;         ///< The folder of its metrics.
    bool is_default = false;  ///< The program did not name its folder.
  };
  /// In the order in which they first began. The built-in worker's are not among them.
  std::vector<Training> trainings() const;
  /// Throws std::system_error.
  void add_training(const Training& training) const;

  /// What tells the run's directories on several nodes, and its run in a tracker, from others.
  /// It is empty until it is made. Both throw std::system_error.
  std::string read_id() const;
  void make_id() const;

  /// Folds count from 1. Each has its own metrics, weights and checkpoints.
  RunDirectory fold(std::int64_t number) const;

 private:
  void lock(int open_flags);

  fs::path root_;
  UniqueFd claim_;
};

inline constexpr const char* kManifestName = "manifest.json";

/// Whether the folder has a checkpoint's manifest, which may still prove to be damaged.
bool is_checkpoint(const fs::path& folder);

/// `path`, or the model.safetensors in it if it is a folder: a run's, or one from Hugging Face.
fs::path weights_file(const fs::path& path);

}  // namespace dtrain
