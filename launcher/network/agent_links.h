#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "launcher/network/link.h"
#include "launcher/network/protocol.h"
#include "launcher/supervisor/lease.h"

namespace dtrain::launch {

/// The coordinator's ends of the links to its agents. It answers their pings with leases, notices
/// their silence, and passes everything else on. It lives on the network thread.
class AgentLinks {
 public:
  struct Options {
    std::string secret;
    LeaseTerms terms;
    Authority::Basis basis = Authority::Basis::kSoleCoordinator;
    /// For Basis::kElection. It must outlive the links.
    const std::atomic<Time>* elected_until = nullptr;
    /// If set, it is given the lease of the coordinator's own node again and again.
    std::function<void(Time until, int first_attempt)> renew_own;
  };

  struct Callbacks {
    std::function<void(NodeId, SocketEnds, protocol::ToCoordinator)> on_message;
    std::function<void(NodeId, SocketEnds, std::string reason)> on_closed;
  };

  AgentLinks(asio::io_context& io, Options options, Callbacks callbacks);
  ~AgentLinks();

  /// Takes a connection that began with protocol::kMagic.
  void accept(NodeId id, UniqueFd socket);
  /// Answers a Hello, after which the node is a member.
  void admit(NodeId id, const protocol::Welcome& welcome);
  void send(NodeId id, const protocol::ToAgent& message);
  void send_to_members(const protocol::ToAgent& message);
  /// Closes the link without a callback.
  void drop(NodeId id);

  /// Ends the leases of all earlier attempts.
  void allow_from(int attempt);

 private:
  struct Peer;

  void on_message(NodeId id, std::string_view bytes);
  void answer(Peer& peer);
  Duration grant(Time now);
  void close(NodeId id, const std::string& reason);
  void watch_silence(NodeId id);
  void renew_own();

  asio::io_context& io_;
  Options options_;
  Callbacks callbacks_;
  Authority authority_;
  std::map<NodeId, std::unique_ptr<Peer>> peers_;
  Alarm own_alarm_;
};

}  // namespace dtrain::launch
