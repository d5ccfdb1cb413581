#pragma once

#include "launcher/job/control_server.h"
#include "launcher/job/heirs.h"
#include "launcher/job/local_node.h"
#include "launcher/job/outlets.h"
#include "launcher/remote/host_starter.h"
#include "launcher/role/office.h"
#include "launcher/supervisor/admission.h"
#include "rendezvous/store_server.h"

namespace dtrain::launch {

/// Connects role::Office and its supervisor to the world: the store, the agents, time and the run
/// directory. If the node has a keeper, it is also one of the job's nodes.
class Coordinator final : role::Office::Driver {
 public:
  struct Options {
    /// Set if this node was a member until now.
    std::optional<protocol::Handover> handover;
    /// Set with etcd. It must outlive the coordinator.
    const std::atomic<Time>* elected_until = nullptr;
    /// Tells of the job's instance, whenever that changes, and at last of its exit code.
    std::function<void(const std::string& instance, std::optional<int> exit_code)> announce;
  };

  /// Throws InputError, and in particular store::AddressInUse. So may the event loop later, if the
  /// run directory turns out not to be this job's.
  Coordinator(LocalNode& node, Options options);

  void start();
  std::uint16_t port() const { return store_.port(); }

  void on_interrupt(int signal);
  /// Where each node has its own launcher, a scheduler signals them all.
  void pass_to_hosts(int signal);

  /// As role::Office has it, with the journal.
  std::optional<protocol::Handover> hand_over(const std::string& reason) const;
  bool has_verdict() const { return verdict_.has_value(); }

 private:
  store::ServerOptions store_options();
  bool is_from_a_node(const SocketEnds& ends) const;
  ControlServer::Callbacks control_callbacks();
  RemoteNodes::Options node_options();
  RemoteNodes::Callbacks node_callbacks();

  role::Office::Options office_options() const;

  SupervisorOptions open(const protocol::Handover* handover) override;
  RunReference run() const override { return job_.run; }
  void adopt(const protocol::Handover& handover) override;
  void announce(const std::string& instance) override { options_.announce(instance, std::nullopt); }
  void admit(NodeId node, const protocol::Hello& hello) override;
  void refuse(NodeId node, const std::string& reason) override { nodes_.refuse(node, reason); }
  void say(const std::string& text) override { node_.frontend.console().say(text); }

  void start_own_agent();
  void start_hosts();
  MirrorProcess::Callbacks mirror_callbacks();

  void on_hello(NodeId id, const protocol::Hello& hello);
  void on_report(NodeId node, NodeReport report);
  void on_lost(NodeId node, const std::string& reason);

  void act();
  void perform(Command order);
  void perform(const ResetStore& reset) { store_.reset(reset.ranks_by_node); }
  void perform(const Say& line);
  void perform(const Record& line);
  void perform(const FinishMirror& finish);
  void perform(const Dismiss& dismiss);
  void perform(const Foretell& foretell);
  void tell(const Verdict& verdict);
  void perform(const Finish& finish);
  void place_rank_zero(NodeId node);
  Verdict with_world_checked(Verdict verdict) const;

  void keep_beating();
  void wait_for_nodes();
  void end_when_nodes_have();
  void end();

  RunRecord& record() const { return node_.record.value(); }
  Supervisor& supervisor() { return *office_.supervisor(); }

  LocalNode& node_;
  Job& job_;
  Options options_;
  std::string bound_;
  store::Server store_;
  RemoteNodes nodes_;
  Heirs heirs_{nodes_};
  role::Office office_{office_options(), *this};
  Admission admission_{false, false};
  std::optional<ControlServer> control_;
  ThroughputMeter throughput_;
  RankZero rank_zero_;
  std::map<NodeId, std::string> outside_addresses_;  // as each node has been told
  std::optional<HostStarter> hosts_;
  Outlets outlets_{node_};
  Alarm alarm_;
  Alarm heartbeat_;
  std::optional<Verdict> verdict_;
  std::string told_;
  bool is_mirror_unusable_ = false;
  bool is_interrupted_ = false;
  bool is_acting_ = false;
  bool has_ended_ = false;
};

}  // namespace dtrain::launch
