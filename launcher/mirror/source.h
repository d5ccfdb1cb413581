#pragma once

#include <optional>
#include <string>

#include "dtrain/run_directory.h"

namespace dtrain::launch {

/// A new folder that goes with this object.
class ScratchFolder {
 public:
  /// Throws InputError.
  explicit ScratchFolder(const std::string& purpose,
                         const fs::path& in = fs::temp_directory_path());
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const fs::path& path() const { return path_; }
  fs::path keep() { return std::exchange(path_, {}); }

 private:
  fs::path path_;
};

/// "RUN@STEP" as its two parts. The second is a step, "best" or empty. Throws InputError.
std::pair<std::string, std::string> split_at_step(const std::string& text);

/// The checkpoint that RUN[@STEP] names. One that is only in a mirror is fetched, and is here for
/// as long as this object is.
class Source {
 public:
  enum class Use {
    kReading,   ///< What the program has saved after its loop counts.
    kTraining,  ///< Only a checkpoint that a loop can go on from does.
  };

  /// Throws InputError.
  Source(const std::string& text, Use use);

  const fs::path& checkpoint() const { return checkpoint_; }
  /// That has the checkpoint, with its metrics.
  const RunDirectory& run() const { return run_; }

 private:
  void fetch(const std::string& url, const std::string& wanted);

  RunDirectory run_{"."};
  std::optional<ScratchFolder> scratch_;
  fs::path checkpoint_;
};

}  // namespace dtrain::launch
