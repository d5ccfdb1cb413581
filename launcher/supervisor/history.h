#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/supervisor/diagnosis.h"

namespace dtrain::launch {

/// All that is known of one rank in one attempt.
struct RankHistory {
  std::string host;
  int pid = 0;
  std::string log_dir;
  int paused_by = 0;                     ///< The signal, if it was stopped when trouble began.
  std::optional<RankProgress> progress;  ///< The latest from before the ranks were asked to end.
  std::optional<RankEnd> end;
  std::optional<Diagnosis> diagnosis;  ///< Set if it ended badly.
  int end_order = 0;
  bool was_asked_to_stop = false;  ///< Before it ended, or said that it was failing.

  /// Whether it still ran when the supervisor gave the attempt up.
  bool outlived_the_trouble() const { return !end || was_asked_to_stop; }

  /// A failure that names this rank and says nothing else yet.
  Failure as_failure(int rank) const {
    return {.rank = rank, .host = host, .pid = pid, .log_dir = log_dir};
  }
};

/// Indexed by rank.
using History = std::vector<RankHistory>;

inline const RankHistory& at(const History& history, int rank) {
  return history.at(static_cast<std::size_t>(rank));
}

template <class Predicate>
std::vector<int> ranks_where(const History& history, Predicate matches) {
  std::vector<int> found;
  for (int rank = 0; rank < std::ssize(history); ++rank) {
    if (matches(at(history, rank))) found.push_back(rank);
  }
  return found;
}

}  // namespace dtrain::launch
