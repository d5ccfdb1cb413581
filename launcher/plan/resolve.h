#pragma once

#include "launcher/plan/job.h"
#include "launcher/plan/programs.h"

namespace dtrain::launch {

inline constexpr int kExitCannotExecute = 126;
inline constexpr int kExitNotFound = 127;

/// The content of the file that an option names. Throws InputError.
std::string read_input(const fs::path& file, std::string_view option);

/// plan_rendezvous, with the hostfile and the secret read. Throws InputError.
Rendezvous arrange_rendezvous(const LaunchOptions& options, const Environment& environment);

/// Works out how many ranks this machine runs, and with which program. Leaves `paths` empty.
/// Throws InputError or NotFoundError.
Job resolve(JobRequest request, Machine machine);

}  // namespace dtrain::launch
