#pragma once

#include <chrono>

#include "dtrain/files.h"

// How a job shows other machines that it still uses a folder: it keeps touching a file there.
namespace dtrain {

inline constexpr std::chrono::seconds kBetweenHeartbeats(2);

void beat(const fs::path& file);

/// Watches the file for up to 20 s, unless it is minutes old, and returns whether it is touched.
bool has_heartbeat(const fs::path& file);

}  // namespace dtrain
