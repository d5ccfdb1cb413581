#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/config/launch_options.h"
#include "dtrain/config/launch_syntax.h"
#include "launcher/plan/hosts.h"
#include "runtime/rank/environment.h"

namespace dtrain::launch {

inline constexpr const char* kSecretVariable = "DTRAIN_SECRET";

/// How a job's nodes find each other.
struct Rendezvous {
  enum class Role {
    kCoordinator,
    kMember,
    kEither,   ///< The coordinator if `host` is this machine and no other launcher here was first.
    kElected,  ///< The coordinator whenever it wins the election in etcd.
  };

  Role role = Role::kCoordinator;
  config::NodeRange nodes;
  std::optional<int> node_rank;
  std::string host;  ///< The coordinator's. Empty with `hosts`, unless the user gave one.
  std::uint16_t port = 0;
  std::string job_id;
  std::string secret;
  std::vector<Host> hosts;  ///< To start agents on.
  std::vector<Host> spare_hosts;
  bool has_spare_hosts = false;  ///< Also in what a host is sent.
  std::vector<config::Endpoint> etcd;
  config::EtcdTuning etcd_tuning;
  double join_timeout = 600;
  double last_call = 3;
  double heartbeat_timeout = 10;

  /// Spares count on after the others.
  const Host& host_at(int place) const {
    const auto index = static_cast<std::size_t>(place);
    return index < hosts.size() ? hosts[index] : spare_hosts.at(index - hosts.size());
  }
  bool may_have_spares() const { return has_spare_hosts || (nodes.max > 1 && !node_rank); }
};

/// Decides from the options and, where they are silent, from a scheduler's variables. It does no
/// I/O, so the caller brings the hosts and fills in the secret. Throws InputError.
Rendezvous plan_rendezvous(const LaunchOptions& options, const Environment& environment,
                           std::vector<Host> hosts);

}  // namespace dtrain::launch
