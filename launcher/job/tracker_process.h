#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>

#include "launcher/event_loop.h"
#include "launcher/plan/job.h"

namespace dtrain::launch {

/// Under --track, the process that sends the run. It reads the run directory by itself, so nothing
/// that it or the tracker does can hold up the job.
class TrackerProcess {
 public:
  /// A process that cannot be started is only reported.
  TrackerProcess(asio::io_context& io, const Job& job, std::function<void(const std::string&)> say);
  ~TrackerProcess() { kill(); }
  TrackerProcess(const TrackerProcess&) = delete;
  TrackerProcess& operator=(const TrackerProcess&) = delete;

  /// The job has its verdict. `on_done` is called once that has been sent, or cannot be.
  void finish(bool is_in_a_hurry, std::function<void()> on_done);

  void give_up();

 private:
  void read();
  void end();
  /// Returns whether it had done its work.
  bool kill();

  std::function<void(const std::string&)> say_;
  std::string advice_;
  asio::posix::stream_descriptor socket_;
  std::string unread_;
  pid_t pid_ = 0;
  std::function<void()> on_done_;
  Alarm alarm_;
  Lifetime lifetime_;
};

}  // namespace dtrain::launch
