#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launcher/supervisor/attempt.h"

namespace dtrain::launch {

struct SupervisorOptions {
  std::vector<Node> nodes;
  int max_restarts = 0;
  Duration max_backoff = std::chrono::seconds(1);
  Timeouts timeouts;
};

/// The one brain of a job: it holds the attempt number, the restart budget and the verdict.
///
/// It does no I/O and reads no clock. Its driver tells it what happened and when, carries out
/// `take_actions()`, and calls `on_tick` at `deadline()`.
class Supervisor {
 public:
  explicit Supervisor(SupervisorOptions options) : options_(std::move(options)) {}
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  void start(Time now);
  void on_report(NodeId node, const NodeReport& report, Time now);
  void on_node_lost(NodeId node, const std::string& reason, Time now);
  /// The launcher got a signal that ends the job.
  void on_interrupt(int signal, Time now);
  /// The launcher got a signal that is meant for the ranks.
  void forward(int signal);
  void on_tick(Time now);

  Time deadline() const;
  Actions take_actions() { return std::exchange(actions_, {}); }

 private:
  void start_attempt(Time now);
  void advance(Time now);
  Duration next_backoff(Time now);
  void finish();

  SupervisorOptions options_;
  Actions actions_;
  std::optional<Attempt> attempt_;
  int attempts_ = 0;
  int world_size_ = 0;
  Time attempt_started_;
  int young_deaths_ = 0;  // in a row
  Time restart_at_ = kNever;
  int interrupt_ = 0;
  Time interrupted_at_;
  bool succeeded_ = false;
  std::optional<Failure> failure_;
};

}  // namespace dtrain::launch
