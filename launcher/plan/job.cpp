#include "launcher/plan/job.h"

#include "dtrain/config/scalar.h"
#include "launcher/network/seal.h"
#include "runtime/wire.h"

namespace dtrain::launch {

JobRequest request_for_host(JobRequest request, int node_rank) {
  const Host host = request.meeting.hosts.at(static_cast<std::size_t>(node_rank));
  request.host_name = host.name;
  request.slots = host.slots;
  request.meeting.hosts.clear();
  request.meeting.role = Meeting::Role::kMember;
  request.meeting.node_rank = node_rank;
  return request;
}

int host_of_rank(const Job& job, std::int64_t rank) {
  const std::int64_t usual = config::parse_integer(job.options().nproc_per_node).value_or(1);
  int node_rank = 0;
  for (const Host& host : job.meeting().hosts) {
    const std::int64_t ranks = host.slots.empty() ? usual : std::ssize(host.slots);
    if (rank >= 0 && rank < ranks) return node_rank;
    rank -= ranks;
    ++node_rank;
  }
  return -1;
}

protocol::Identity identity_of(const JobRequest& request) {
  const Meeting& meeting = request.meeting;
  return {meeting.job_id, meeting.nodes.min, meeting.nodes.max, digest_of(request.shared_settings),
          digest_of(wire::encode(request.target))};
}

}  // namespace dtrain::launch
