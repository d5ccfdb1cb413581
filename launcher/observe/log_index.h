#pragma once

#include <map>
#include <string>

#include "launcher/observe/history.h"

namespace dtrain::launch {

/// Where a run's ranks keep their logs.
struct AttemptLogs {
  std::int64_t world_size = 0;  ///< It counts the ranks that have not started yet.
  std::map<std::int64_t, RunHistory::Logs> ranks;
};

/// By attempt. It goes by the run's events and by its folders, since a node that is not the
/// coordinator has only those.
std::map<std::int64_t, AttemptLogs> index_logs(const RunDirectory& run, const RunHistory& history);

/// Whether the rank ran on another host, and has no folder that this machine can see.
bool are_elsewhere(const RunHistory::Logs& logs);

}  // namespace dtrain::launch
