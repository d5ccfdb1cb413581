#pragma once

#include <functional>
#include <memory>

#include "launcher/agent/agent_core.h"
#include "launcher/agent/inspector.h"
#include "launcher/agent/lease_feed.h"
#include "launcher/agent/oom_watch.h"
#include "launcher/agent/planner.h"
#include "launcher/process/keeper_process.h"
#include "launcher/process/message_socket.h"
#include "launcher/process/shell_command.h"
#include "runtime/storage/replicator.h"

namespace dtrain::launch {

/// Runs one node's ranks as the supervisor commands, and holds their snapshots. It connects
/// agent::Core to the keeper, the ranks' streams and channels, and the clock.
class Agent {
 public:
  struct Callbacks {
    std::function<void(const NodeReport&)> on_report;
    /// The agent can run no more ranks, for this reason.
    std::function<void(const std::string&)> on_broken;
  };

  /// `job` and `console` must outlive the agent.
  Agent(asio::io_context& io, const KeeperProcess& keeper, Console& console, const Job& job,
        LeaseFeed& lease);

  /// Puts the agent under a coordinator, the first or a later one.
  void attach(Reach reach, Callbacks callbacks);

  /// The coordinator is lost: kills the ranks and gives up the saves, but keeps the snapshots.
  /// `on_quiet` is called once no rank is left, and `on_broken` as before.
  void detach(const std::function<void()>& on_quiet,
              std::function<void(const std::string&)> on_broken);

  void execute(const NodeCommand& command);

  void follow_terminal_size();

  /// Passes on what has been written, and stops listening to the ranks and the template.
  void release_output();

 private:
  void check_health(const StartRanks& start);
  bool answer_while_checking(const NodeCommand& command);
  void act();
  void perform(const agent::Launch& launch);
  void perform(const keeper::Request& request) { tell_keeper(request); }
  void perform(const SnapshotCommand& command) { state_.execute(command); }
  void perform(const runtime::CopyCommand& command);
  void perform(const agent::WarmUp& warm_up);
  void perform(const ExpectRestart& /*expect*/) { standbys_.expect_restart(); }
  void perform(const OutsideAddress& outside) { planner_.set_outside_address(outside.address); }
  void perform(const agent::OrderStop& stop);
  void perform(NodeReport report);
  void perform(const agent::ReportExit& exit);
  void perform(const agent::AskProbes& ask) {
    core_.on_asked(inspector_.ask(ask.depth), Clock::now());
  }
  void perform(const agent::ForceStacks& /*force*/) { inspector_.force_stacks(); }
  void perform(const agent::MeasureAnswers& measure);
  void perform(const ProfileRanks& profile);
  void perform(const agent::ReportProgress& progress);
  void perform(const agent::ReleaseTemplate& /*release*/) { template_output_.reset(); }
  void perform(const agent::ReleaseRanks& release);
  void perform(const agent::Say& say) { console_.say(say.text); }

  void on_request(int client, int local_rank, const runtime::channel::Request& request);
  void on_probes_message(int client, int local_rank, const probe::Message& message);
  void on_client_gone(int client);
  void report_profile(int local_rank, const std::string& file, const std::string& problem);
  void report_soon(NodeReport report);
  void send_reports();
  void set_lingering(int local_rank, bool does);

  Standbys::Callbacks standby_callbacks();
  void start_template();
  void start_rank(const OutputTargets& targets, int local_rank);
  void tell_keeper(const keeper::Request& request, std::vector<UniqueFd> descriptors = {});
  LocalRank& rank_at(int local_rank) { return *ranks_.at(static_cast<std::size_t>(local_rank)); }

  asio::io_context& io_;
  Console& console_;
  const Job& job_;
  Placement next_placement_;  // as far as it can be foreseen
  Callbacks callbacks_;
  agent::Core core_;
  MessageSocket keeper_;
  ProgressBoard progress_;
  std::unique_ptr<runtime::Mover> mover_;
  runtime::Replicator state_;
  ChannelServer channels_;
  Planner planner_;
  Keyboard keyboard_;
  Standbys standbys_;
  std::unique_ptr<ShellCommand> health_check_;
  std::optional<OomWatch> oom_;
  std::optional<RankOutput> template_output_;
  Inspector::Ranks ranks_;
  Inspector inspector_{ranks_, keyboard_, standbys_};
  std::vector<NodeReport> unsent_reports_;
  Alarm alarm_;
  Alarm report_alarm_;
  bool is_acting_ = false;
};

}  // namespace dtrain::launch
