#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>

#include "launcher/network/link.h"
#include "launcher/network/protocol.h"
#include "launcher/supervisor/roster.h"

namespace dtrain::launch {

/// The coordinator's connections to the agents of other nodes: who may join, and who is still
/// there.
class RemoteNodes {
 public:
  struct Options {
    protocol::Identity identity;
    std::string secret;
    protocol::Welcome welcome;
  };

  struct Callbacks {
    /// Returns why not, if the node cannot join. It must not send to the node before it returns.
    std::function<std::optional<std::string>(const Node&)> may_join;
    std::function<void(NodeId, const protocol::Hello&)> on_joined;
    std::function<void(NodeId, const NodeReport&)> on_report;
    std::function<void(NodeId, int signal)> on_interrupted;
    std::function<void(NodeId, const std::string& reason)> on_lost;
    std::function<void(const std::string&)> say;
  };

  /// Node ids count from 1.
  RemoteNodes(asio::io_context& io, Options options, Callbacks callbacks);
  ~RemoteNodes();

  /// Takes a connection that began with protocol::kMagic.
  void accept(UniqueFd socket);

  void send(NodeId node, const protocol::ToAgent& message);
  void send_to_all(const protocol::ToAgent& message);

  /// Cuts a node off, which makes its agent kill its ranks.
  void drop(NodeId node, const std::string& reason);

  bool has_members() const { return !member_addresses_.empty(); }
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
  struct Peer;

  void on_message(NodeId id, std::string_view bytes);
  void on_hello(NodeId id, const protocol::Hello& hello);
  void expect_life(NodeId id);

  asio::io_context& io_;
  Options options_;
  Callbacks callbacks_;
  std::map<NodeId, std::unique_ptr<Peer>> peers_;
  std::multiset<std::string> member_addresses_;
  std::multiset<std::string> outside_addresses_;
  NodeId last_id_ = 0;
};

}  // namespace dtrain::launch
