#pragma once

#include <sys/types.h>

#include <optional>

#include "dtrain/files.h"

namespace dtrain::launch {

/// A child that speaks the fork protocol on `socket`.
struct TemplateProcess {
  pid_t pid = 0;
  UniqueFd socket;
};

/// The body of the keeper process, which starts a node's ranks and owns all that descends from
/// them. As a subreaper it inherits every orphan, so neither a double fork nor setsid escapes it.
///
/// It serves keeper::Request messages on `lifeline`. When that closes, however the launcher
/// ended, it kills the whole tree and returns.
/// `copy` is used for the first template that is asked for.
void run_keeper(UniqueFd lifeline, std::optional<TemplateProcess> copy);

}  // namespace dtrain::launch
