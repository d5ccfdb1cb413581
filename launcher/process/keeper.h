#pragma once

#include "dtrain/files.h"

namespace dtrain::launch {

/// The body of the keeper process, which starts a node's ranks and owns all that descends from
/// them. As a subreaper it inherits every orphan, so neither a double fork nor setsid escapes it.
///
/// It serves keeper::Request messages on `lifeline`. When that closes, however the launcher
/// ended, it kills the whole tree and returns.
void run_keeper(UniqueFd lifeline);

}  // namespace dtrain::launch
