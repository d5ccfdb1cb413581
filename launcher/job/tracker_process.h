#pragma once

#include "launcher/plan/job.h"
#include "launcher/process/side_process.h"

namespace dtrain::launch {

/// Under --track, the process that sends the run. It reads the run directory by itself, so nothing
/// that it or the tracker does can hold up the job.
class TrackerProcess {
 public:
  /// A process that cannot be started is only reported.
  TrackerProcess(asio::io_context& io, const Job& job, std::function<void(const std::string&)> say);

  /// The job has its verdict. `on_done` is called once that has been sent, or cannot be.
  void finish(bool is_in_a_hurry, std::function<void()> on_done);

  void give_up();

 private:
  void end();

  std::function<void(const std::string&)> say_;
  std::string advice_;
  std::optional<SideProcess> process_;
  std::function<void()> on_done_;
  Alarm alarm_;
};

}  // namespace dtrain::launch
