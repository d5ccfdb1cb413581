#pragma once

#include <string>
#include <vector>

#include "launcher/plan/job.h"
#include "launcher/plan/placement.h"
#include "launcher/plan/stream.h"

namespace dtrain::launch {

/// Where one of a rank's streams goes.
struct StreamPlan {
  bool to_console = true;
  bool to_log = true;
  bool labelled = false;    ///< Even if the console is no terminal.
  bool log_is_due = false;  ///< The user asked for the file, so it exists even if empty.
};

/// Everything about how one rank starts. Making it does no I/O.
struct RankPlan {
  int rank = 0;
  std::vector<std::string> command;
  std::vector<std::string> arguments;  ///< The end of `command` that the program sees as its own.
  Environment variables;               ///< Set on top of the launcher's own.
  std::vector<int> cpus;               ///< Empty for any.
  bool reads_stdin = false;
  bool is_alone = false;
  fs::path log_dir;
  std::string label;
  bool labelled_on_terminal = false;
  PerStream<StreamPlan> streams;

  fs::path error_file() const { return log_dir / "error.json"; }
  fs::path stacks_file() const { return log_dir / "stacks.log"; }
  fs::path heartbeat_file() const { return log_dir / "heartbeat"; }
};

RankPlan plan_rank(const Job& job, const Placement& placement, const StoreRoute& store,
                   int local_rank);

/// Whether the user has set torchrun's variable for that.
bool wants_store_in_rank_zero(const Job& job);

/// The plan of the job's template: like a rank's, without what differs by rank or by attempt.
RankPlan plan_template(const Job& job, const StoreRoute& store);

/// The plan as a comment and a command that a shell would run.
std::string describe(const RankPlan& plan);

}  // namespace dtrain::launch
