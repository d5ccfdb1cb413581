#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dtrain/run_directory.h"
#include "dtrain/score.h"

// The checkpoints that a run has, here and in its mirror.
namespace dtrain::launch {

struct Save {
  std::string folder;  ///< Relative to the run directory, if it is within that.
  std::int64_t step = 0;
  double time = 0;  ///< Epoch seconds.
  std::uint64_t bytes = 0;
  std::optional<Score> score;
  bool is_kept = false;  ///< For good.
  bool is_best = false;
  fs::path path;  ///< Empty if it is only in the mirror.
  bool is_mirrored = false;
};

/// What the job last knew of its mirror.
struct MirrorState {
  std::string url;
  bool is_failing = false;
  std::vector<Save> saves;  ///< The oldest first.
};

std::optional<MirrorState> read_mirror_state(const RunDirectory& run);

/// Training by training, the oldest first. `run` may also be a checkpoint folder. Throws
/// std::system_error.
std::vector<Save> list_saves(const RunDirectory& run);

}  // namespace dtrain::launch
