#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "launcher/agent/local_rank.h"
#include "launcher/process/channel.h"
#include "launcher/process/keeper_messages.h"
#include "launcher/process/keeper_process.h"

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
        StoreRoute store, Callbacks callbacks);

  void execute(const NodeCommand& command);

  /// Passes on what the ranks have written, and stops listening to them.
  void release_ranks() { ranks_.clear(); }

 private:
  void handle(const StartRanks& start);
  void handle(const StopRanks& stop);
  void handle(const KillRanks& kill);
  void handle(const keeper::Started& started);
  void handle(const keeper::NotStarted& failed);
  void handle(const keeper::Exited& exited);
  void handle(const keeper::Leftovers& leftovers);
  void handle(const keeper::Quiet& quiet);

  void start_rank(int local_rank);
  void tell_keeper(const keeper::Request& request, std::vector<UniqueFd> descriptors = {});
  LocalRank& rank_at(int local_rank) { return *ranks_.at(static_cast<std::size_t>(local_rank)); }

  asio::io_context& io_;
  Console& console_;
  const Job& job_;
  StoreRoute store_;
  Callbacks callbacks_;
  Channel keeper_;
  Placement placement_;
  std::vector<std::unique_ptr<LocalRank>> ranks_;
};

}  // namespace dtrain::launch
