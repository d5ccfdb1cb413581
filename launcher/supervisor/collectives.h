#pragma once

#include <optional>
#include <string>

#include "launcher/supervisor/history.h"

// What the ranks' flight recorders say when they are laid side by side.
namespace dtrain::launch {

/// What a rank was last seen to do. The collective that it failed in counts as unfinished.
std::optional<CollectiveLog> log_of(const RankHistory& rank);

/// The first collective that a rank has entered and not come out of.
std::optional<CollectiveLog::Call> awaited_call(const std::optional<CollectiveLog>& log);

/// "all_reduce 412 (77 floats)".
std::string describe(const CollectiveLog::Call& call);

/// Where ranks that should be in one collective have parted.
struct Divergence {
  std::vector<int> ranks;    ///< Those at fault.
  bool is_mismatch = false;  ///< They called something else, rather than nothing.
  std::string story;         ///< A sentence that names them.
};

/// Goes by the stacks-deep look at ranks that were still running, and by what the others said as
/// they ended.
std::optional<Divergence> find_divergence(const History& history);

/// The ranks that keep all others waiting, because they enter collectives last, for much of the
/// time that the logs cover. It compares the wall clocks of their nodes.
std::vector<int> find_latecomers(const std::vector<RankProgress>& ranks);

}  // namespace dtrain::launch
