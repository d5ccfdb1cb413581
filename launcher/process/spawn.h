#pragma once

#include <sys/types.h>

#include <span>
#include <string>
#include <vector>

#include "dtrain/files.h"
#include "launcher/event_loop.h"
#include "rendezvous/rank_environment.h"

namespace dtrain::launch {

/// Starts `command`, found as a shell would find it, and returns its pid for the caller to reap.
/// The child leads a new session, has default signal handling, and is killed if the caller dies.
/// `descriptors` become its 0, 1, 2, ... and it inherits no others. Throws std::system_error.
pid_t spawn(asio::io_context& io, const std::vector<std::string>& command,
            const Environment& environment, std::span<const UniqueFd> descriptors);

}  // namespace dtrain::launch
