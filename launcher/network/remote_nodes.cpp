#include "launcher/network/remote_nodes.h"

#include <algorithm>
#include <ranges>

#include "dtrain/overloaded.h"
#include "dtrain/text.h"

namespace dtrain::launch {

RemoteNodes::RemoteNodes(asio::io_context& io, NetworkThread& network, Options options,
                         Callbacks callbacks)
    : io_(io), network_(network), options_(std::move(options)), callbacks_(std::move(callbacks)) {
  if (options_.links.renew_own) links();
}

OnNetworkThread<AgentLinks>& RemoteNodes::links() {
  if (links_) return *links_;
  auto& links =
      links_.emplace(network_, options_.links,
                     AgentLinks::Callbacks{
                         relay_to(io_, lifetime_, std::bind_front(&RemoteNodes::on_message, this)),
                         relay_to(io_, lifetime_, std::bind_front(&RemoteNodes::on_closed, this))});
  links.post([attempt = first_attempt_](AgentLinks& all) { all.allow_from(attempt); });
  return links;
}

void RemoteNodes::accept(UniqueFd socket) {
  strangers_.insert(++last_id_);
  links().post([id = last_id_, socket = std::move(socket)](AgentLinks& all) mutable {
    all.accept(id, std::move(socket));
  });
}

void RemoteNodes::send(NodeId node, protocol::ToAgent message) {
  links().post([node, message = std::move(message)](AgentLinks& all) { all.send(node, message); });
}

void RemoteNodes::send_to_all(protocol::ToAgent message) {
  if (has_members())
    links().post([message = std::move(message)](AgentLinks& all) { all.send_to_members(message); });
}

void RemoteNodes::allow_from(int attempt) {
  if (std::exchange(first_attempt_, attempt) != attempt && links_)
    links_->post([attempt](AgentLinks& all) { all.allow_from(attempt); });
}

void RemoteNodes::drop(NodeId node, const std::string& reason) {
  links().post([node](AgentLinks& all) { all.drop(node); });
  const auto entry = members_.extract(node);
  if (!entry) return;
  const Peer& peer = entry.mapped();
  member_addresses_.extract(peer.ends.peer);
  member_addresses_.extract(peer.ranks_address);
  outside_addresses_.extract(peer.ends.local);
  callbacks_.on_lost(node, reason);
}

void RemoteNodes::on_closed(NodeId id, const SocketEnds& ends, const std::string& reason) {
  if (strangers_.erase(id) > 0) callbacks_.say(strf("refused a node at {}: {}", ends.peer, reason));
  if (asking_.erase(id) > 0) callbacks_.on_lost(id, reason);
  drop(id, reason);
}

std::vector<NodeId> RemoteNodes::oldest_members(std::size_t count) const {
  std::vector<NodeId> ids;
  std::ranges::copy(members_ | std::views::keys | std::views::take(count), std::back_inserter(ids));
  return ids;
}

bool RemoteNodes::has_member_on_loopback() const {
  return std::ranges::any_of(member_addresses_, is_loopback);
}

std::string RemoteNodes::address_of(NodeId node) const {
  return members_.contains(node) ? members_.at(node).ends.peer : "";
}

void RemoteNodes::on_message(NodeId id, const SocketEnds& ends,
                             const protocol::ToCoordinator& message) {
  if (!members_.contains(id) && strangers_.erase(id) == 0) return;
  std::visit(
      Overloaded{[&](const protocol::Hello& hello) { on_hello(id, ends, hello); },
                 [](const protocol::Ping&) {},
                 [&](const NodeReport& report) { callbacks_.on_report(id, report); },
                 [&](const protocol::Interrupted& interrupted) {
                   callbacks_.on_interrupted(id, interrupted.signal);
                 },
                 [&](const protocol::Broken& broken) { drop(id, printable(broken.reason)); }},
      message);
}

void RemoteNodes::on_hello(NodeId id, const SocketEnds& ends, const protocol::Hello& hello) {
  const protocol::Identity& ours = options_.identity;
  asking_[id] = {ends, hello.host, hello.launcher_id, hello.ranks_address,
                 ours.arguments_digest != hello.identity.arguments_digest};
  if (const auto mismatch = protocol::find_mismatch(ours, hello.identity))
    return refuse(id, *mismatch);
  if (hello.ranks < 1 || hello.ranks > kMaxRanksPerNode || hello.node_rank.value_or(0) < 0 ||
      (hello.node_rank >= ours.max_nodes && !hello.came_through_ssh))
    return refuse(id, "it asks for a place or a number of ranks that cannot be");
  // A node that was cut off may be back before its silence has been noticed.
  const auto earlier = std::ranges::find_if(
      members_, [&](const auto& member) { return member.second.launcher_id == hello.launcher_id; });
  if (earlier != members_.end()) drop(earlier->first, "it had lost its connection");
  callbacks_.on_hello(id, hello);
}

void RemoteNodes::refuse(NodeId node, const std::string& reason) {
  const Peer peer = asking_.extract(node).mapped();
  callbacks_.say(
      strf("refused the node {} at {}: {}", printable(peer.host), peer.ends.peer, reason));
  send(node, protocol::Refusal{reason});
}

void RemoteNodes::admit(NodeId node, const protocol::Welcome& welcome) {
  const Peer& peer = members_.insert(asking_.extract(node)).position->second;
  member_addresses_.insert({peer.ends.peer, peer.ranks_address});
  if (!is_loopback(peer.ends.local)) outside_addresses_.insert(peer.ends.local);
  links().post([node, welcome](AgentLinks& all) { all.admit(node, welcome); });
  if (peer.has_other_arguments) {
    const std::string warning = strf(
        "warning: {} runs another program than the coordinator, or gives it other arguments. If "
        "these are two jobs, they have merged: give each its own --rdzv-id",
        printable(peer.host));
    callbacks_.say(warning);
    send(node, protocol::Notice{warning});
  }
}

}  // namespace dtrain::launch
