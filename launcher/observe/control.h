#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dtrain/run_directory.h"
#include "launcher/supervisor/messages.h"

// How `dtrain status` and `dtrain stop` reach a job: a Unix socket without a file, named after the
// run directory. Each end accepts only its own user at the other.
namespace dtrain::launch {

/// Where the ranks are that answered in time.
struct Survey {
  int attempt = -1;
  std::vector<RankProgress> ranks;
};

namespace control {

inline constexpr char kAskSurvey = '?';
inline constexpr char kAskStop = '!';

/// With its leading zero byte.
std::string address_of(const fs::path& run_dir);

}  // namespace control

/// Nothing if no launcher on this machine has the run. These throw if it is another user's.
std::optional<Survey> ask_for_survey(const RunDirectory& run);

/// Returns when the launcher has ended, or at once and with false if there is none.
bool ask_to_stop(const RunDirectory& run);

}  // namespace dtrain::launch
