#pragma once

#include "launcher/agent/channel_server.h"
#include "launcher/agent/standbys.h"

namespace dtrain::launch {

/// Works out how this node's ranks and their template are started: command, variables and logs.
class Planner {
 public:
  /// All of these must outlive it.
  Planner(const Job& job, Console& console, const ProgressBoard& progress,
          const ChannelServer& channels);

  void set_reach(Reach reach) { reach_ = std::move(reach); }
  void set_outside_address(const std::string& address) { reach_.outside_address = address; }
  /// Where the other nodes reach this one.
  std::string own_address() const;
  void route_to_store(const RankZero& rank_zero);

  PlannedRank plan_rank(const Placement& placement, int local_rank) const;
  std::pair<RankPlan, keeper::StartTemplate> plan_template() const;
  OutputTargets output_targets(int attempt) const;
  /// For a rank whose probe has found out which framework it uses.
  Environment late_variables(const std::string& framework, const Placement& placement,
                             int local_rank) const;
  Environment whole_environment(Environment variables) const;
  bool can_keep_standby() const { return job_.keeps_standby() && has_probe_; }

 private:
  std::vector<int> ignored_signals() const;

  const Job& job_;
  Console& console_;
  const ProgressBoard& progress_;
  const ChannelServer& channels_;
  bool has_probe_;
  Reach reach_;
  StoreRoute store_;
};

}  // namespace dtrain::launch
