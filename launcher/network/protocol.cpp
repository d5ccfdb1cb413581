#include "launcher/network/protocol.h"

#include "dtrain/text.h"
#include "runtime/ipc/digest.h"
#include "runtime/ipc/wire.h"

namespace dtrain::launch::protocol {

Identity identity_of(const JobRequest& request) {
  const Rendezvous& rendezvous = request.rendezvous;
  return {rendezvous.job_id, rendezvous.nodes.min, rendezvous.nodes.max,
          runtime::digest_of(request.shared_settings),
          runtime::digest_of(wire::encode(request.target))};
}

std::optional<std::string> find_mismatch(const Identity& ours, const Identity& theirs) {
  const auto id_of = [](const Identity& one) {
    return one.job_id.empty() ? "none" : in_quotes(one.job_id);
  };
  const auto nodes_of = [](const Identity& one) {
    return one.min_nodes == one.max_nodes ? std::to_string(one.min_nodes)
                                          : strf("{}:{}", one.min_nodes, one.max_nodes);
  };
  if (ours.job_id != theirs.job_id) {
    return strf("it belongs to another job: its id (--rdzv-id) is {}, and the coordinator's is {}",
                id_of(theirs), id_of(ours));
  }
  if (nodes_of(ours) != nodes_of(theirs)) {
    return strf("its node count (--nnodes) is {}, and the coordinator's is {}", nodes_of(theirs),
                nodes_of(ours));
  }
  if (ours.config_digest != theirs.config_digest) {
    return "its config differs from the coordinator's; only name, data.path and launch options may "
           "differ between nodes";
  }
  if (ours.job_id.empty() && ours.arguments_digest != theirs.arguments_digest) {
    return "it runs another program than the coordinator, or gives it other arguments; if the two "
           "do belong to one job, give every node the same --rdzv-id";
  }
  return std::nullopt;
}

}  // namespace dtrain::launch::protocol
