#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "dtrain/run_directory.h"
#include "launcher/plan/stream.h"

namespace dtrain::launch {

struct LogChoice {
  std::set<std::int64_t> ranks;         ///< Empty for all.
  std::optional<std::int64_t> attempt;  ///< By default the latest.
  std::vector<Stream> streams;
  std::optional<std::uint64_t> last_lines;  ///< Of each log.
  bool follows = false;
};

using Warn = std::function<void(std::string_view)>;

/// Prints the chosen logs on stdout, and tells `warn` what it cannot show. Returns false if some
/// are not to be had on this machine. Throws InputError for a rank or attempt that does not exist,
/// and std::system_error.
bool print_logs(const RunDirectory& run, const LogChoice& choice, const Warn& warn);

}  // namespace dtrain::launch
