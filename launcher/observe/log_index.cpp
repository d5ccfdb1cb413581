#include "launcher/observe/log_index.h"

#include <algorithm>

#include "dtrain/text.h"
#include "runtime/ipc/addresses.h"

namespace dtrain::launch {
namespace {

constexpr std::string_view kAttemptPrefix = "attempt_";

/// The entries of `folder` that are named `prefix` and a number.
std::map<std::int64_t, fs::path> numbered_in(const fs::path& folder, std::string_view prefix) {
  std::map<std::int64_t, fs::path> found;
  for (const fs::path& entry : list_directory(folder)) {
    const std::string name = entry.filename();
    if (!name.starts_with(prefix)) continue;
    if (const auto number = to_integer(name.substr(prefix.size()))) found[*number] = entry;
  }
  return found;
}

}  // namespace

std::map<std::int64_t, AttemptLogs> index_logs(const RunDirectory& run, const RunHistory& history) {
  std::map<std::int64_t, AttemptLogs> index;
  for (const RunHistory::Attempt& attempt : history.attempts) {
    AttemptLogs& logs = index[attempt.number] = {attempt.world_size, attempt.logs};
    // Earlier releases did not record the folder.
    for (auto& [rank, place] : logs.ranks) {
      if (place.folder.empty())
        place.folder = run.logs() / strf("{}{}/{}", kAttemptPrefix, attempt.number, rank);
    }
  }
  // What is here counts for more than a recorded path, as the run may have been moved or copied.
  for (const auto& [attempt, attempt_folder] : numbered_in(run.logs(), kAttemptPrefix)) {
    for (const auto& [rank, folder] : numbered_in(attempt_folder, "")) {
      AttemptLogs& logs = index[attempt];
      logs.ranks[rank].folder = folder;
      logs.world_size = std::max(logs.world_size, rank + 1);
    }
  }
  return index;
}

bool are_elsewhere(const RunHistory::Logs& logs) {
  std::error_code ignored;
  return !fs::exists(logs.folder, ignored) && logs.host != "localhost" && logs.host != host_name();
}

}  // namespace dtrain::launch
