#include "launcher/network/remote_nodes.h"

#include <algorithm>

#include "dtrain/overloaded.h"
#include "dtrain/text.h"
#include "runtime/wire.h"

namespace dtrain::launch {

struct RemoteNodes::Peer {
  explicit Peer(asio::io_context& io) : silence(io) {}

  std::unique_ptr<Link> link;
  Alarm silence;
  bool is_member = false;
  bool was_refused = false;
};

RemoteNodes::RemoteNodes(asio::io_context& io, Options options, Callbacks callbacks)
    : io_(io), options_(std::move(options)), callbacks_(std::move(callbacks)) {}

RemoteNodes::~RemoteNodes() = default;

void RemoteNodes::accept(UniqueFd socket) {
  const NodeId id = ++last_id_;
  (peers_[id] = std::make_unique<Peer>(io_))->link = std::make_unique<Link>(
      io_, std::move(socket), Link::Side::kCoordinator, options_.secret,
      Link::Callbacks{
          .on_ready = [this, id] { expect_life(id); },
          .on_message = [this, id](std::string_view bytes) { on_message(id, bytes); },
          .on_closed = [this, id](const Link::Closure& closure) { drop(id, closure.reason); }});
}

void RemoteNodes::send(NodeId node, const protocol::ToAgent& message) {
  if (const auto peer = peers_.find(node); peer != peers_.end())
    peer->second->link->send(wire::encode(message));
}

void RemoteNodes::send_to_all(const protocol::ToAgent& message) {
  const std::string bytes = wire::encode(message);
  for (const auto& [id, peer] : peers_) {
    if (peer->is_member) peer->link->send(bytes);
  }
}

void RemoteNodes::drop(NodeId node, const std::string& reason) {
  const auto entry = peers_.extract(node);
  if (!entry) return;
  const Peer& peer = *entry.mapped();
  const SocketEnds& ends = peer.link->ends();
  if (!peer.is_member) {
    if (!peer.was_refused) callbacks_.say(strf("refused a node at {}: {}", ends.peer, reason));
    return;
  }
  member_addresses_.extract(ends.peer);
  outside_addresses_.extract(ends.local);
  callbacks_.on_lost(node, reason);
}

bool RemoteNodes::has_member_on_loopback() const {
  return std::ranges::any_of(member_addresses_, is_loopback);
}

std::string RemoteNodes::address_of(NodeId node) const {
  return peers_.contains(node) ? peers_.at(node)->link->ends().peer : "";
}

void RemoteNodes::expect_life(NodeId id) {
  const double timeout = options_.welcome.heartbeat_timeout;
  peers_.at(id)->silence.set_in(from_seconds(timeout), [this, id, timeout] {
    drop(id, strf("no heartbeat for {}; it is dead, frozen or cut off", format_seconds(timeout)));
  });
}

void RemoteNodes::on_message(NodeId id, std::string_view bytes) {
  const auto message = wire::decode<protocol::ToCoordinator>(bytes);
  const Peer& peer = *peers_.at(id);
  if (peer.was_refused || peer.is_member == std::holds_alternative<protocol::Hello>(message))
    throw wire::MalformedMessage();
  expect_life(id);
  std::visit(
      Overloaded{[&](const protocol::Hello& hello) { on_hello(id, hello); },
                 [&](const protocol::Ping& ping) { send(id, protocol::Pong{ping.sent_at}); },
                 [&](const NodeReport& report) { callbacks_.on_report(id, report); },
                 [&](const protocol::Interrupted& interrupted) {
                   callbacks_.on_interrupted(id, interrupted.signal);
                 },
                 [&](const protocol::Broken& broken) { drop(id, printable(broken.reason)); }},
      message);
}

void RemoteNodes::on_hello(NodeId id, const protocol::Hello& hello) {
  constexpr int kMostRanks = 4096;
  const protocol::Identity& ours = options_.identity;
  if (hello.ranks < 1 || hello.ranks > kMostRanks || hello.node_rank.value_or(0) < 0)
    throw wire::MalformedMessage();
  Peer& peer = *peers_.at(id);
  const SocketEnds& ends = peer.link->ends();
  auto refusal = protocol::find_mismatch(ours, hello.identity);
  if (!refusal && hello.node_rank >= ours.max_nodes) throw wire::MalformedMessage();
  if (!refusal) refusal = callbacks_.may_join({id, hello.host, hello.ranks, hello.node_rank});
  if (refusal) {
    peer.was_refused = true;
    callbacks_.say(
        strf("refused the node {} at {}: {}", printable(hello.host), ends.peer, *refusal));
    return send(id, protocol::Refusal{*refusal});
  }
  peer.is_member = true;
  member_addresses_.insert(ends.peer);
  if (!is_loopback(ends.local)) outside_addresses_.insert(ends.local);
  send(id, options_.welcome);
  if (ours.job_id.empty() && options_.secret.empty() &&
      ours.arguments_digest != hello.identity.arguments_digest) {
    const std::string warning = strf(
        "warning: {} runs the program with different arguments than the coordinator. If these "
        "are two jobs, they have merged: give each its own --rdzv-id",
        printable(hello.host));
    callbacks_.say(warning);
    send(id, protocol::Notice{warning});
  }
  callbacks_.on_joined(id, hello);
}

}  // namespace dtrain::launch
