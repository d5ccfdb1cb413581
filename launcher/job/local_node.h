#pragma once

#include "dtrain/random_id.h"
#include "launcher/agent/agent.h"
#include "launcher/job/frontend.h"
#include "launcher/mirror/carrier.h"
#include "launcher/network/network_thread.h"

namespace dtrain::launch {

/// What this machine has of a job. It outlives any one coordinator, and with it the snapshots do.
struct LocalNode {
  /// `own_keeper` is null on a launcher that only coordinates its hosts.
  LocalNode(const KeeperProcess* own_keeper, Job own_job, Frontend::Callbacks callbacks)
      : keeper(own_keeper),
        job(std::move(own_job)),
        frontend(job.options(), std::move(callbacks)) {}

  std::function<void(const std::string&)> speaker() {
    return [this](const std::string& message) { frontend.console().say(message); };
  }

  void say_notes() {
    for (const std::string& note : std::exchange(job.notes, {})) frontend.console().say(note);
  }

  /// The run directory's config may be an earlier job's, or another machine's.
  void give_ranks_own_config() {
    if (!job.request.trains_from_config()) return;
    job.paths.config =
        (config ? *config : config.emplace("dtrain-config", job.request.config_yaml)).path();
  }

  /// Starts the agent, unless it has served an earlier coordinator.
  void attach_agent(Reach reach, Agent::Callbacks callbacks) {
    (agent ? *agent : agent.emplace(frontend.io(), *keeper, frontend.console(), job, lease))
        .attach(std::move(reach), std::move(callbacks));
  }

  const KeeperProcess* keeper;
  Job job;
  std::string id = random_id();
  Frontend frontend;
  /// A coordinator has one, and so has a member that was given a run directory of its own.
  std::optional<RunRecord> record;
  std::optional<MemoryFile> config;
  LeaseFeed lease;
  std::optional<Agent> agent;
  Carrier carrier{frontend.io(), job};
  NetworkThread network;
};

}  // namespace dtrain::launch
