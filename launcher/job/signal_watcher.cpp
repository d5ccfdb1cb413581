#include "launcher/job/signal_watcher.h"

#include <csignal>

namespace dtrain::launch {
namespace {

bool is_ignored(int signal) {
  struct sigaction current{};
  return ::sigaction(signal, nullptr, &current) == 0 && current.sa_handler == SIG_IGN;
}

}  // namespace

SignalWatcher::SignalWatcher(asio::io_context& io, const std::vector<int>& signals,
                             std::function<void(int)> on_signal)
    : signals_(io), on_signal_(std::move(on_signal)) {
  for (const int signal : signals) {
    if (signal != SIGHUP || !is_ignored(signal))
      signals_.add(signal, asio::signal_set::flags::restart);
  }
  await_signal();
}

void SignalWatcher::await_signal() {
  signals_.async_wait([this](const boost::system::error_code& cancelled, int signal) {
    if (cancelled) return;
    await_signal();
    on_signal_(signal);
  });
}

}  // namespace dtrain::launch
