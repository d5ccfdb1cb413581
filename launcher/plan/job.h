#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dtrain/config/launch_options.h"
#include "launcher/plan/machine.h"
#include "launcher/plan/rendezvous.h"

namespace dtrain::launch {

/// What the user asked for, before any machine is looked at.
struct JobRequest {
  LaunchOptions options;
  /// A script, module or program and its arguments. Empty for the built-in worker.
  std::vector<std::string> target;
  std::string name;
  std::string config_yaml;      ///< With every default filled in. Empty for a job without a config.
  std::string shared_settings;  ///< The part of the config that all nodes must agree on.
  /// The config that repeats a script's or program's launch, if its run is to record one. It is
  /// empty if the command cannot be written as text.
  std::optional<std::string> command_yaml;
  bool saves_checkpoints = true;
  fs::path data_path;
  Rendezvous rendezvous;
  /// Set in what a host is sent: the name that the user knows it by, and its devices.
  std::string host_name;
  std::vector<int> slots;
  /// For the built-in worker to evaluate or predict. They take the place of a config.
  std::vector<std::string> worker_arguments;
  /// A script or program without --run-dir. If an output flag gives it a run directory, its
  /// checkpoints still go to the working directory.
  bool is_run_unnamed = false;

  std::string run_name() const {
    return name.empty() ? fs::path(target.at(0)).stem().native() : name;
  }
  bool trains_from_config() const { return target.empty() && worker_arguments.empty(); }
};

/// The coordinator's run, as the other nodes are told of it.
struct RunReference {
  std::string directory;  ///< Empty if it is a temporary one.
  std::string id;         ///< Empty for a run that began on one node, or with an earlier release.
  bool is_resumed = false;
  bool may_adopt = false;  ///< The user asked to resume, but the coordinator has no such run.
};

/// Where a job's files go on one node.
struct JobPaths {
  fs::path run_dir;
  fs::path config;
  fs::path logs;
  bool logs_by_local_rank = false;  ///< torchrun's layout, under --log-dir.
  bool is_run = false;              ///< It is not a private folder that is only there for the logs.
  bool is_temporary = false;        ///< The run directory is removed unless the job fails.

  fs::path attempt_logs(int attempt) const { return logs / ("attempt_" + std::to_string(attempt)); }
};

/// A request as it applies to one node.
struct Job {
  enum class Kind { kWorker, kPython, kProgram };

  JobRequest request;
  Machine machine;
  JobPaths paths;
  RunReference run;  ///< Set once the coordinator has the directory.
  std::string run_id;
  int ranks = 1;
  Kind kind = Kind::kProgram;
  /// The worker or the Python that runs the target; empty for a program.
  fs::path runner;
  bool runs_python = false;  ///< Also true of a program that is Python, or a script for it.
  bool forks = false;
  Framework framework = Framework::kAuto;  ///< It stays kAuto unless it is named or recognised.
  bool has_claimed_directory = false;      ///< Before it was detached.
  std::vector<std::vector<int>> cpus;      ///< Of each local rank; empty if they are not pinned.
  std::vector<std::string> devices;  ///< Of each local rank, with slots or --virtual-local-rank.
  std::vector<std::string> notes;    ///< To tell the user.
  /// Called once a rank has started, or this node has begun to wait for others; perhaps again
  /// later.
  std::function<void()> on_under_way = [] {};

  bool is_tuned() const { return kind == Kind::kWorker || options().tune; }
  /// Any program may turn out to start a Python.
  bool has_probe() const { return kind != Kind::kWorker && !options().no_probe; }
  bool may_restart() const {
    return options().max_restarts > 0 || rendezvous().nodes.min < rendezvous().nodes.max ||
           rendezvous().may_have_spares();
  }
  /// A shell script is the user's own code, so it cannot be started ahead of its turn.
  bool keeps_standby() const {
    return runs_python && has_probe() && !forks && !options().no_standby && may_restart();
  }
  /// What a rank will find, but for the variables that dtrain sets.
  Environment users_environment() const {
    Environment environment = options().env;
    environment.insert(machine.environment.begin(), machine.environment.end());
    return environment;
  }
  /// Those of the defaults that the user has not set.
  Environment unless_set(Environment defaults) const {
    std::erase_if(defaults, [this](const auto& one) {
      return options().env.contains(one.first) || machine.environment.contains(one.first);
    });
    return defaults;
  }

  const LaunchOptions& options() const { return request.options; }
  const Rendezvous& rendezvous() const { return request.rendezvous; }
};

/// The request as one of its hosts is to see it.
JobRequest request_for_host(JobRequest request, int node_rank);

/// The node rank of the host that runs `rank` at first, or -1.
int host_of_rank(const Job& job, std::int64_t rank);

std::string cannot_fork_note(const std::string& reason);

}  // namespace dtrain::launch
