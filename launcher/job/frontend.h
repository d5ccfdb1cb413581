#pragma once

#include <functional>
#include <optional>

#include "launcher/event_loop.h"
#include "launcher/job/run_record.h"
#include "launcher/output/console.h"

namespace dtrain::launch {

/// What every launcher has towards its user, coordinator or not: the event loop, the console,
/// signals, and the way it ends.
class Frontend {
 public:
  struct Callbacks {
    std::function<void(int)> on_interrupt;
    std::function<void(int)> on_signal_for_ranks;
    std::function<void()> on_resize;
  };

  Frontend(const LaunchOptions& options, Callbacks callbacks);

  asio::io_context& io() { return io_; }
  Console& console() { return console_; }

  /// Runs until `end` has been called and the output is out.
  Verdict run();

  /// `record`, if there is one, must outlive `run`.
  void end(const Verdict& verdict, const RunRecord* record);

 private:
  void on_signal(int signal);
  void flush();

  std::vector<int> stopping_signals_;
  Duration grace_;
  Callbacks callbacks_;
  asio::io_context io_{1};
  Console console_;
  SignalWatcher signals_;
  std::optional<Verdict> verdict_;
  const RunRecord* record_ = nullptr;
  bool was_interrupted_ = false;
};

}  // namespace dtrain::launch
