#pragma once

#include "launcher/job/control_server.h"
#include "launcher/job/event_hook.h"
#include "launcher/job/heirs.h"
#include "launcher/job/local_node.h"
#include "launcher/job/tracker_process.h"
#include "launcher/mirror/mirror_process.h"
#include "launcher/remote/host_starter.h"
#include "launcher/supervisor/admission.h"
#include "launcher/supervisor/supervisor.h"
#include "rendezvous/store_server.h"

namespace dtrain::launch {

/// Connects the supervisor to the world: the store, the agents, time and the run directory. If the
/// node has a keeper, it is also one of the job's nodes.
class Coordinator {
 public:
  struct Options {
    /// Set if this node was a member until now.
    std::optional<protocol::Handover> handover;
    /// Set with etcd. It must outlive the coordinator.
    const std::atomic<Time>* elected_until = nullptr;
  };

  struct Callbacks {
    /// The job's `instance` is known, or has turned out to be that of an earlier coordinator.
    std::function<void(const std::string& instance)> on_instance;
    std::function<void(const Verdict&)> on_verdict;
  };

  /// Throws InputError, and in particular store::AddressInUse. So may the event loop later, if the
  /// run directory turns out not to be this job's.
  Coordinator(LocalNode& node, Options options, Callbacks callbacks);

  void start();
  std::uint16_t port() const { return store_.port(); }

  void on_interrupt(int signal);
  /// Where each node has its own launcher, a scheduler signals them all.
  void pass_to_hosts(int signal);

  /// What this node brings to the next coordinator, once it has lost its office for that reason.
  /// Nothing if the job is as good as over, or has not begun.
  std::optional<protocol::Handover> hand_over(const std::string& reason) const;
  bool has_verdict() const { return verdict_.has_value(); }

 private:
  store::ServerOptions store_options();
  bool is_from_a_node(const SocketEnds& ends) const;
  ControlServer::Callbacks control_callbacks();
  RemoteNodes::Options node_options();
  RemoteNodes::Callbacks node_callbacks();

  void await_orphans();
  void open(const protocol::Handover* handover);
  void start_own_agent(const protocol::Handover* handover);
  void start_hosts();
  void start_tracker();
  void start_mirror(bool is_under_way);

  void on_hello(NodeId id, const protocol::Hello& hello);
  void consider(NodeId id, const protocol::Hello& hello);
  std::optional<std::string> check_handover(const protocol::Hello& hello) const;
  void adopt(const protocol::Handover& handover);
  protocol::JobNews news() const;

  void on_report(NodeId node, NodeReport report);
  void on_lost(NodeId node, const std::string& reason);

  void act();
  void perform(Command order);
  void perform(const ResetStore& reset) { store_.reset(reset.ranks_by_node); }
  void perform(const Say& say);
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
  Supervisor& supervisor() { return supervisor_.value(); }

  LocalNode& node_;
  Job& job_;
  Options options_;
  Callbacks callbacks_;
  std::string id_ = random_id();
  std::string instance_ = random_id();
  std::string bound_;
  store::Server store_;
  RemoteNodes nodes_;
  Heirs heirs_{nodes_};

  // While the run directory is another job's, unless that job's nodes come and say otherwise.
  std::optional<std::string> orphaned_run_;
  std::map<NodeId, protocol::Hello> held_back_;

  std::optional<Supervisor> supervisor_;
  Admission admission_{false, false};
  std::optional<ControlServer> control_;
  ThroughputMeter throughput_;
  RankZero rank_zero_;
  std::optional<HostStarter> hosts_;
  std::optional<TrackerProcess> tracker_;
  std::optional<MirrorProcess> mirror_;
  bool is_mirror_unusable_ = false;
  EventHook hook_{node_.frontend.io(), job_, node_.speaker()};
  Alarm alarm_;
  Alarm heartbeat_;
  std::optional<Verdict> verdict_;
  std::string told_;
  bool has_adopted_ = false;
  bool is_interrupted_ = false;
  bool is_acting_ = false;
  bool has_ended_ = false;
};

}  // namespace dtrain::launch
