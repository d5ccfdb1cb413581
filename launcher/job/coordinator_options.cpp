#include "launcher/job/coordinator_options.h"

#include <algorithm>

#include "dtrain/random_id.h"
#include "rendezvous/store_server.h"
#include "runtime/ipc/addresses.h"

namespace dtrain::launch {

// A name may mean loopback here and something else to the other nodes, or not resolve here at all.
// Then only listening everywhere is sure to work; the store still admits only the job's nodes.
std::string address_to_bind(const Rendezvous& rendezvous) {
  const bool is_alone = rendezvous.nodes.max == 1 && rendezvous.hosts.empty();
  if (is_alone || rendezvous.host == "localhost") return rendezvous.host;
  if (is_numeric(rendezvous.host) && !interface_of(resolve_host(rendezvous.host)[0]).empty())
    return rendezvous.host;
  const auto is_here = [](const Host& host) { return host.name == "localhost"; };
  const bool all_are_here = std::ssize(rendezvous.hosts) == rendezvous.nodes.max &&
                            std::ranges::all_of(rendezvous.hosts, is_here) &&
                            std::ranges::all_of(rendezvous.spare_hosts, is_here);
  return all_are_here && rendezvous.host.empty() ? "127.0.0.1" : store::kEveryAddress;
}

bool may_be_taken_over(const Job& job) {
  const Rendezvous& rendezvous = job.rendezvous();
  return rendezvous.nodes.max > 1 && rendezvous.hosts.empty() && !rendezvous.secret.empty() &&
         (job.options().max_restarts > 0 || !rendezvous.etcd.empty());
}

Authority::Basis basis_of_authority(const Job& job) {
  if (!job.rendezvous().etcd.empty()) return Authority::Basis::kElection;
  return may_be_taken_over(job) ? Authority::Basis::kLoyalty : Authority::Basis::kSoleCoordinator;
}

SupervisorOptions supervisor_options(const Job& job, const EarlierJobs& earlier) {
  constexpr double kLeastLearnedTimeout = 60;
  const LaunchOptions& options = job.options();
  const Rendezvous& rendezvous = job.rendezvous();
  const bool has_peers = rendezvous.nodes.max > 1 || rendezvous.has_spare_hosts;
  MembershipOptions membership{.min_nodes = rendezvous.nodes.min,
                               .max_nodes = rendezvous.nodes.max,
                               .nodes_can_return = has_peers,
                               .join_timeout = from_seconds(rendezvous.join_timeout),
                               .last_call = from_seconds(rendezvous.last_call),
                               .authority = basis_of_authority(job)};
  for (const Host& host : rendezvous.hosts) membership.expected.push_back(host.name);
  return {.membership = membership,
          .max_restarts = static_cast<int>(options.max_restarts),
          .max_backoff = from_seconds(options.max_backoff),
          .timeouts = {.grace = from_seconds(options.shutdown_timeout),
                       .heartbeat = from_seconds(rendezvous.heartbeat_timeout)},
          .hangs = {.timeout = from_seconds(options.hang_timeout.value_or(kLeastLearnedTimeout)),
                    .learns = !options.has_fixed_hang_timeout(),
                    .ends_attempt = options.hang_timeout || options.learns_hang_timeout,
                    .interval = std::chrono::seconds(1)},
          .first_attempt = earlier.next_attempt,
          .known_checkpoints = earlier.checkpoints,
          .keeps_copies = has_peers && !rendezvous.secret.empty() && !options.no_copies,
          .may_be_taken_over = may_be_taken_over(job),
          .launch = random_id(),
          .fails_on_finding = options.checks == CheckMode::kFail,
          .has_mirror = !options.mirror.empty()};
}

}  // namespace dtrain::launch
