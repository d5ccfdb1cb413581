#pragma once

#include <deque>

#include "dtrain/json.h"
#include "launcher/plan/job.h"
#include "launcher/process/shell_command.h"

namespace dtrain::launch {

/// Runs `--on-event` for one event after another, while the job goes on.
class EventHook {
 public:
  /// `job` must outlive it.
  EventHook(asio::io_context& io, const Job& job, std::function<void(const std::string&)> say)
      : io_(io), job_(job), say_(std::move(say)) {}

  /// Takes a line of events.jsonl, and passes it on if it is of a kind that people want to hear of.
  void on_event(Json event);

  /// Calls back once all have been passed on, or after twice the time that one may take.
  void finish(std::function<void()> on_done);
  void give_up();

 private:
  void run_next();

  asio::io_context& io_;
  const Job& job_;
  std::function<void(const std::string&)> say_;
  std::deque<std::string> waiting_;
  std::unique_ptr<ShellCommand> running_;
  std::function<void()> on_done_;
  Alarm alarm_{io_};
  bool has_warned_ = false;
};

}  // namespace dtrain::launch
