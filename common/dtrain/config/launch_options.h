#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/files.h"

namespace dtrain {

enum class StartMethod { kAuto, kSpawn, kFork, kForkServer };
enum class ProgressSource { kAuto, kOutput, kSteps, kHeartbeat };
enum class CheckMode { kWarn, kFail, kOff };
enum class NumaBinding { kNone, kNode, kSocket, kExclusive, kCoreComplex };
enum class Framework { kAuto, kTorch, kHorovod, kMpi, kJax, kXla };

inline constexpr std::int64_t kMaxRanksPerNode = 4096;
inline constexpr std::array kFrameworkNames{"auto", "torch", "horovod", "mpi", "jax", "xla"};
inline constexpr std::array kTrackerNames{"mlflow", "clearml", "wandb"};

inline const char* name_of(Framework framework) {
  return kFrameworkNames.at(static_cast<std::size_t>(framework));
}

/// The options of `dtrain launch`. Each is a flag, a PET_ variable and a key under `launch`.
/// launch_schema.cpp says what they mean.
struct LaunchOptions {
  std::string nproc_per_node;  ///< Empty for each host's slots, or else one.
  StartMethod start_method = StartMethod::kAuto;
  std::vector<std::string> preload;
  std::map<std::string, std::string> env;
  fs::path run_dir;
  bool resume = false;
  bool detach = false;
  bool dry_run = false;

  std::vector<std::string> command;
  bool module = false;
  bool no_python = false;
  bool run_path = false;
  bool local_rank = false;
  bool use_env = false;
  std::string role = "default";
  bool virtual_local_rank = false;
  NumaBinding numa_binding = NumaBinding::kNone;
  bool tune = false;
  bool no_pinning = false;

  std::int64_t max_restarts = 0;
  double max_backoff = 1;
  std::optional<double> hang_timeout;
  double shutdown_timeout = 30;
  std::vector<std::string> signals_to_handle{"SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"};
  double monitor_interval = 0.1;

  std::optional<std::int64_t> stdin_rank = 0;
  fs::path log_dir;
  std::string redirects = "0";
  std::string tee = "0";
  std::string log_line_prefix_template;
  std::vector<std::string> local_ranks_filter;
  std::vector<std::string> duplicate_stdout_filters;
  std::vector<std::string> duplicate_stderr_filters;
  std::string logs_specs = "default";
  std::string event_log_handler = "null";

  std::string nnodes;
  std::optional<std::int64_t> node_rank;
  bool standalone = false;
  std::string master_addr;
  std::optional<std::int64_t> master_port;
  std::string rdzv_backend = "static";
  std::string rdzv_endpoint;
  std::string rdzv_id;
  std::string rdzv_conf;
  std::string local_addr;
  fs::path secret_file;
  bool no_secret = false;
  double heartbeat_timeout = 10;

  fs::path hostfile;
  std::string hosts;
  std::string include;
  std::string exclude;
  std::string ssh_command;
  std::string remote_dtrain;

  fs::path working_dir;

  bool no_probe = false;
  bool no_standby = false;
  bool learns_hang_timeout = false;  ///< `hang_timeout`, if set, is then the least that it may be.
  ProgressSource progress_from = ProgressSource::kAuto;

  bool no_copies = false;
  bool no_snapshots = false;
  CheckMode checks = CheckMode::kWarn;
  std::string mirror;
  std::string fork_from;
  bool attach = false;
  fs::path accelerate_config;
  std::string on_event;
  std::string health_check;
  double hook_timeout = 60;

  Framework framework = Framework::kAuto;
  std::optional<std::int64_t> world_size;
  std::string track;  ///< One of kTrackerNames, or empty.
  bool track_weights = false;

  bool has_fixed_hang_timeout() const { return hang_timeout && !learns_hang_timeout; }
  bool uses_etcd() const { return rdzv_backend.starts_with("etcd"); }
  /// Whether the checkpoints must be in a run directory, even if the user has named none.
  bool needs_own_run() const { return !mirror.empty() || !fork_from.empty(); }
  bool has_hosts() const { return !hostfile.empty() || !hosts.empty(); }
};

}  // namespace dtrain
