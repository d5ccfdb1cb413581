#include "runtime/session/stop_signals.h"

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "runtime/rank/progress.h"

namespace dtrain::runtime {
namespace {

std::atomic<int> received_stop_signal = 0;
std::atomic<int> last_stop_signal = 0;
std::atomic<bool> is_obeyed = false;
std::atomic<unsigned> requests_to_save = 0;
std::atomic<bool> has_launcher = false;

std::mutex handlers_mutex;
int handler_users = 0;
std::map<int, struct sigaction> replaced_handlers;

void note_signal(int signal) {
  if (signal == SIGUSR1) {
    ++requests_to_save;
  } else if (own_slot().stop_order == StopOrder::kAtOnce) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  } else if (signal == SIGINT && received_stop_signal == SIGINT && !has_launcher) {
    // A second Ctrl-C gives up the save. A launcher sees to that itself.
    ::sigaction(signal, &replaced_handlers.at(signal), nullptr);
    std::raise(signal);
  } else {
    received_stop_signal = last_stop_signal = signal;
  }
}

}  // namespace

StopSignals::StopSignals() : requests_seen_(requests_to_save) {
  own_slot();  // mapped now, which a handler may not do
  has_launcher = std::getenv(kProgressVariable) != nullptr;
  const std::scoped_lock lock(handlers_mutex);
  if (handler_users++ > 0) return;
  struct sigaction noting{};
  noting.sa_handler = note_signal;
  noting.sa_flags = SA_RESTART;
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) {
    ::sigaction(signal, nullptr, &replaced_handlers[signal]);
    const bool is_under_nohup = signal == SIGHUP && replaced_handlers[signal].sa_handler == SIG_IGN;
    if (!is_under_nohup) ::sigaction(signal, &noting, nullptr);
  }
}

StopSignals::~StopSignals() {
  const std::scoped_lock lock(handlers_mutex);
  if (--handler_users > 0) return;
  for (const auto& [signal, handler] : replaced_handlers) ::sigaction(signal, &handler, nullptr);
  if (is_obeyed.exchange(false)) received_stop_signal = 0;
}

int StopSignals::pending() {
  // The launcher's order can be seen a moment before its signal.
  const bool is_ordered = own_slot().stop_order == StopOrder::kSaveFirst;
  return received_stop_signal == 0 && is_ordered ? SIGTERM : received_stop_signal.load();
}

void StopSignals::note_obeyed() { is_obeyed = true; }

int StopSignals::exit_status() { return last_stop_signal == 0 ? 0 : 128 + last_stop_signal; }

bool StopSignals::take_request_to_save() {
  const unsigned now = requests_to_save;
  return std::exchange(requests_seen_, now) != now;
}

}  // namespace dtrain::runtime
