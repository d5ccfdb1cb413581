#pragma once

#include <functional>
#include <map>
#include <set>

#include "launcher/network/agent_links.h"
#include "launcher/network/network_thread.h"

namespace dtrain::launch {

/// The other nodes as the coordinator's main loop sees them: who may join, and who is still there.
class RemoteNodes {
 public:
  struct Options {
    protocol::Identity identity;
    AgentLinks::Options links;
  };

  struct Callbacks {
    /// The node belongs to this job, and waits for `admit` or `refuse`.
    std::function<void(NodeId, const protocol::Hello&)> on_hello;
    std::function<void(NodeId, const NodeReport&)> on_report;
    std::function<void(NodeId, int signal)> on_interrupted;
    std::function<void(NodeId, const std::string& reason)> on_lost;
    std::function<void(const std::string&)> say;
  };

  /// Node ids count from 1.
  RemoteNodes(asio::io_context& io, NetworkThread& network, Options options, Callbacks callbacks);

  /// Takes a connection that began with protocol::kMagic.
  void accept(UniqueFd socket);

  void admit(NodeId node, const protocol::Welcome& welcome);
  void refuse(NodeId node, const std::string& reason);

  void send(NodeId node, protocol::ToAgent message);
  void send_to_all(protocol::ToAgent message);

  /// Ends the leases of all earlier attempts.
  void allow_from(int attempt);

  /// Cuts a node off, which makes its agent kill its ranks.
  void drop(NodeId node, const std::string& reason);

  bool has_members() const { return !members_.empty(); }
  /// The `count` members that have been there the longest.
  std::vector<NodeId> oldest_members(std::size_t count) const;
  bool has_member_at(const std::string& address) const {
    return member_addresses_.contains(address);
  }
  bool has_member_on_loopback() const;
  /// Empty if the node has gone.
  std::string address_of(NodeId node) const;

  /// An address, other than loopback, at which some member has reached this machine; or nothing.
  std::string outside_address() const {
    return outside_addresses_.empty() ? "" : *outside_addresses_.begin();
  }

 private:
  struct Peer {
    SocketEnds ends;
    std::string host;
    std::string launcher_id;
    std::string ranks_address;
    bool has_other_arguments = false;
  };

  OnNetworkThread<AgentLinks>& links();
  void on_message(NodeId id, const SocketEnds& ends, const protocol::ToCoordinator& message);
  void on_hello(NodeId id, const SocketEnds& ends, const protocol::Hello& hello);
  void on_closed(NodeId id, const SocketEnds& ends, const std::string& reason);

  asio::io_context& io_;
  NetworkThread& network_;
  Options options_;
  Callbacks callbacks_;
  std::set<NodeId> strangers_;
  std::map<NodeId, Peer> asking_;
  std::map<NodeId, Peer> members_;
  std::multiset<std::string> member_addresses_;
  std::multiset<std::string> outside_addresses_;
  NodeId last_id_ = 0;
  int first_attempt_ = 0;
  Lifetime lifetime_;
  std::optional<OnNetworkThread<AgentLinks>> links_;  // a job of one node has no need of them
};

}  // namespace dtrain::launch
