#include "launcher/plan/job.h"

#include "dtrain/config/scalar.h"

namespace dtrain::launch {

JobRequest request_for_host(JobRequest request, int node_rank) {
  const Host host = request.rendezvous.host_at(node_rank);
  request.rendezvous.spare_hosts.clear();
  request.host_name = host.name;
  request.slots = host.slots;
  request.rendezvous.hosts.clear();
  request.rendezvous.role = Rendezvous::Role::kMember;
  request.rendezvous.node_rank = node_rank;
  return request;
}

int host_of_rank(const Job& job, std::int64_t rank) {
  const std::int64_t usual = config::parse_integer(job.options().nproc_per_node).value_or(1);
  int node_rank = 0;
  for (const Host& host : job.rendezvous().hosts) {
    const std::int64_t ranks = host.slots.empty() ? usual : std::ssize(host.slots);
    if (rank >= 0 && rank < ranks) return node_rank;
    rank -= ranks;
    ++node_rank;
  }
  return -1;
}

std::string cannot_fork_note(const std::string& reason) {
  return "spawning the ranks, because they cannot be forked: " + reason;
}

}  // namespace dtrain::launch
