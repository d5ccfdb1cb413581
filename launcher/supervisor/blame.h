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
  std::optional<RankEnd> end;
  std::optional<Diagnosis> diagnosis;  ///< Set if it ended badly.
  int end_order = 0;
  bool was_asked_to_stop = false;  ///< Before it ended.

  /// A failure that names this rank and says nothing else yet.
  Failure as_failure(int rank) const {
    return {.rank = rank, .host = host, .pid = pid, .log_dir = log_dir};
  }
};

/// Picks the root cause among `ranks`, which are indexed by rank and of which one has failed.
/// The first rank to exit is often only the first to notice.
Failure assign_blame(const std::vector<RankHistory>& ranks);

}  // namespace dtrain::launch
