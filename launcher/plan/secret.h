#pragma once

#include "launcher/plan/rendezvous.h"

namespace dtrain::launch {

/// What the job's nodes prove to each other. Unless the user gives one it is that in their own
/// file, which is made on first use. Empty for one node, and with --no-secret. Throws InputError.
std::string choose_secret(const LaunchOptions& options, const Environment& environment,
                          const Rendezvous& rendezvous);

}  // namespace dtrain::launch
