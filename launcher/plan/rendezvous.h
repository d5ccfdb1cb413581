#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/config/launch_options.h"
#include "dtrain/config/launch_syntax.h"
#include "launcher/plan/hosts.h"
#include "runtime/rank_environment.h"

namespace dtrain::launch {

inline constexpr const char* kSecretVariable = "DTRAIN_SECRET";

/// How a job's nodes find each other.
struct Rendezvous {
  enum class Role {
    kCoordinator,
    kMember,
    kEither,  ///< The coordinator if `host` is this machine and no other launcher here was first.
  };

  Role role = Role::kCoordinator;
  config::NodeRange nodes;
  std::optional<int> node_rank;
  std::string host;  ///< The coordinator's. Empty with `hosts`, unless the user gave one.
  std::uint16_t port = 0;
  std::string job_id;
  std::string secret;
  std::vector<Host> hosts;  ///< To start agents on.
  bool under_srun = false;
  double join_timeout = 600;
  double last_call = 3;
  double heartbeat_timeout = 10;
};

/// Decides from the options and, where they are silent, from a scheduler's variables. It does no
/// I/O, so the caller brings the hosts and fills in the secret. Throws InputError.
Rendezvous plan_rendezvous(const LaunchOptions& options, const Environment& environment,
                           std::vector<Host> hosts);

}  // namespace dtrain::launch
