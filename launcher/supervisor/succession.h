#pragma once

#include "launcher/supervisor/ledger.h"
#include "launcher/supervisor/recovery_plan.h"

// What lets a job outlive its coordinator. Every node keeps it, and brings it to the next one.
namespace dtrain::launch {

struct JobState {
  enum class Takeover {
    kNone,  ///< The job ends with its coordinator.
    kCostsRestart,
    kFree,  ///< Enough nodes would be left, or no attempt has begun.
  };

  Takeover takeover = Takeover::kNone;
  bool has_begun = false;
  bool is_attempt_on = false;
  int next_attempt = 0;
  int restarts = 0;
  int nodes = 0;  ///< With the coordinator's own, and with spares.
  KnownCheckpoints known_checkpoints;
  std::vector<std::string> left_out;
  Ledger::Balance accounts;
  std::string launch;
  std::vector<CheckFinding> findings;
  Marks marks;

  /// Grows with the steps that the job has made safe.
  std::int64_t progress() const {
    std::int64_t saved = 0;
    std::int64_t copied = 0;
    for (const auto& known : known_checkpoints) saved += known.second.step;
    for (const auto& mark : marks) copied += mark.second.copied;
    return std::max(saved, copied);
  }
};

/// One node's account of how it lost its coordinator.
struct Succession {
  JobState state;
  std::string coordinator;  ///< Its host.
  std::string reason;
  double seconds_since_heard = 0;
  /// Its connection closed while it still answered, so its process has ended.
  bool saw_it_end = false;
  bool was_coordinator = false;  ///< The node is that coordinator, and has stepped down.
};

}  // namespace dtrain::launch
