#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

// Which of several folders is a training's own. It does no I/O.
namespace dtrain::runtime {

/// What tells one training from another. Most fields are digests, and an empty one is not known.
struct Training {
  std::string program;
  std::string command;  ///< The process's own, with its arguments.
  /// By name: the shapes that are tracked, and how its optimizers and schedulers were built.
  std::map<std::string, std::string> settings;

  // Where its Checkpointer was made.
  std::string source;       ///< The files on the way there.
  std::string lines;        ///< The calls on the way there, by their place in those files.
  std::string text;         ///< The same calls, by what they say.
  std::string round;        ///< The variables of the loops around them.
  bool may_repeat = false;  ///< There may be a loop that `round` says nothing of.
  int number = 0;           ///< Among the process's Checkpointers.

  // What it began with, on rank 0.
  std::string seed;  ///< Empty if the program has set none.
  std::string state;
  std::string data;
  int world_size = 1;
};

/// One start of a launcher, or of a program without one. Restarts are its attempts.
struct Launch {
  bool is_restart_of(const Launch& other) const {
    return id == other.id && attempt != other.attempt;
  }

  std::string id;
  int attempt = 0;
  std::string target;  ///< A digest of the command that the launcher was given.
};

/// A loop that the program left with `break`.
struct Break {
  std::string place;
  std::int64_t step = 0;
};

/// The names of the fields, here and within, are those of the stored file.
struct Owner {
  Training training;
  Launch launch;  ///< That used the folder last.
  std::string folder_name;
  bool is_finished = false;
  bool logs_beside = false;  ///< Its metrics are beside its folder, and not in it.
  std::vector<Break> breaks;
};

/// The default folder, or one beside it.
struct Candidate {
  std::optional<Owner> owner;
  /// It has checkpoints but no owner, as a folder of an earlier release has, and they may serve.
  bool is_adoptable = false;
  bool is_vacant = false;       ///< Nothing in it would be lost.
  bool is_of_this_run = false;  ///< It belongs to a run directory that the user has named.
  bool is_used = false;         ///< By another training of this process.
  bool is_busy = false;         ///< Another process has locked it.
};

struct Choice {
  enum class Kind { kGoOn, kAfresh, kBusy, kAmbiguous };

  Kind kind = Kind::kAfresh;
  /// With kAfresh it may be the number of candidates, which stands for a new folder.
  std::size_t index = 0;
};

Choice choose_folder(const Training& training, const Launch& launch,
                     const std::vector<Candidate>& candidates);

/// What keeps `training` from going on with `other`, such as "another command".
std::string describe_difference(const Training& training, const Training& other);

/// The breaks that the program must repeat on its way to `restored_step`. Only a restart repeats
/// one at that very step.
std::vector<Break> breaks_to_repeat(const Owner& owner, const Launch& launch,
                                    std::int64_t restored_step);

}  // namespace dtrain::runtime
