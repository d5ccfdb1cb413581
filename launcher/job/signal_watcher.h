#pragma once

#include <functional>
#include <vector>

#include <boost/asio/signal_set.hpp>

#include "launcher/event_loop.h"

namespace dtrain::launch {

/// Turns signals into calls on the event loop. SIGHUP is left alone under nohup.
class SignalWatcher {
 public:
  SignalWatcher(asio::io_context& io, const std::vector<int>& signals,
                std::function<void(int)> on_signal);

 private:
  void await_signal();

  asio::signal_set signals_;
  std::function<void(int)> on_signal_;
};

}  // namespace dtrain::launch
