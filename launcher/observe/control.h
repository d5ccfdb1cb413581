#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dtrain/run_directory.h"
#include "launcher/supervisor/messages.h"

// How commands such as `dtrain status` reach a job: a Unix socket without a file, named after the
// run directory. Each end accepts only its own user at the other.
namespace dtrain::launch {

/// Where the ranks are that answered in time.
struct Survey {
  int attempt = -1;
  std::vector<RankProgress> ranks;
  std::string stall;  ///< What holds the job up, if it has been found stalled.
  std::optional<CopyStatus> copy;
};

struct ProfileRequest {
  std::int64_t steps = 0;
  std::vector<int> ranks;  ///< Empty for all.
  double patience = 0;     ///< In seconds.
};

struct Profiles {
  int world_size = 0;
  std::vector<RankProfiled> ranks;  ///< Those that answered in time, before the attempt ended.
};

namespace control {

struct Stop {};

/// A Depth asks for a Survey. To Stop, the answer is that the socket closes with the launcher.
using Request = std::variant<Depth, ProfileRequest, Stop>;

/// With its leading zero byte.
std::string address_of(const fs::path& run_dir);

}  // namespace control

/// Nothing if no launcher on this machine has the run. These throw if it is another user's.
std::optional<Survey> ask_for_survey(const RunDirectory& run, Depth depth = Depth::kCollectives);
std::optional<Profiles> ask_for_profiles(const RunDirectory& run, const ProfileRequest& request);

/// Returns when the launcher has ended, or at once and with false if there is none.
bool ask_to_stop(const RunDirectory& run);

}  // namespace dtrain::launch
