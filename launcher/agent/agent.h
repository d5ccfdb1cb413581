#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "launcher/agent/local_rank.h"
#include "launcher/agent/oom_watch.h"
#include "launcher/agent/python_support.h"
#include "launcher/process/keeper_messages.h"
#include "launcher/process/keeper_process.h"
#include "launcher/process/message_socket.h"

namespace dtrain::launch {

/// Runs one node's ranks as the supervisor commands, through the node's keeper. It decides nothing.
class Agent {
 public:
  struct Callbacks {
    std::function<void(const NodeReport&)> on_report;
    /// The agent can do nothing more, for this reason.
    std::function<void(const std::string&)> on_broken;
  };

  /// `job` and `console` must outlive the agent.
  Agent(asio::io_context& io, const KeeperProcess& keeper, Console& console, const Job& job,
        Reach reach, Callbacks callbacks);

  void execute(const NodeCommand& command);
  void follow_terminal_size();

  /// The keeper kills everything at `deadline`, unless this is called again first.
  void run_no_longer_than(Time deadline);

  /// Passes on what has been written, and stops listening to the ranks and the template.
  void release_output();

 private:
  void handle(const StartRanks& start);
  void handle(const SignalRanks& signal);
  void handle(const InspectRanks& inspect);
  void handle(const StopRanks& stop);
  void handle(const KillRanks& kill);
  void handle(const keeper::Started& started);
  void handle(const keeper::NotStarted& failed);
  void handle(const keeper::Exited& exited);
  void handle(const keeper::Paused& paused);
  void handle(const keeper::SignalHeld&);
  void handle(const keeper::TemplateGone& gone);
  void handle(const keeper::Leftovers& leftovers);
  void handle(const keeper::Quiet& quiet);

  OutputTargets output_targets() const;
  Environment whole_environment(Environment variables) const;
  void start_template();
  void start_rank(const OutputTargets& targets, int local_rank);
  void await_stacks(std::vector<LocalRank*> asked, Time deadline, std::size_t bytes_before);
  void report_inspection(bool with_stacks);
  void tell_keeper(const keeper::Request& request, std::vector<UniqueFd> descriptors = {});
  LocalRank& rank_at(int local_rank) { return *ranks_.at(static_cast<std::size_t>(local_rank)); }

  asio::io_context& io_;
  Console& console_;
  const Job& job_;
  Reach reach_;
  StoreRoute store_;
  Callbacks callbacks_;
  MessageSocket keeper_;
  ProgressBoard progress_;
  std::optional<MemoryFile> snapshots_;
  std::optional<PythonSupport> python_;
  std::optional<OomWatch> oom_;
  bool needs_template_;
  std::optional<RankOutput> template_output_;
  Placement placement_;
  std::vector<std::unique_ptr<LocalRank>> ranks_;
  Alarm stacks_alarm_;
};

}  // namespace dtrain::launch
