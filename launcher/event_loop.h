#pragma once

#include <functional>
#include <memory>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

#include "launcher/clock.h"

namespace dtrain::launch {

namespace asio = boost::asio;

/// A one-shot timer. Unlike a bare Asio timer it never fires after it was moved, cancelled or
/// destroyed, even if it had already expired.
class Alarm {
 public:
  explicit Alarm(asio::io_context& io) : timer_(io) {}

  void set(Time when, std::function<void()> action) {
    cancel();
    if (when == kNever) return;
    action_ = std::make_shared<std::function<void()>>(std::move(action));
    timer_.expires_at(when);
    timer_.async_wait([this, pending = std::weak_ptr(action_)](const boost::system::error_code&) {
      if (const auto due = pending.lock()) {
        action_.reset();
        (*due)();
      }
    });
  }

  void set_in(Duration delay, std::function<void()> action) {
    set(Clock::now() + delay, std::move(action));
  }

  void cancel() {
    if (std::exchange(action_, nullptr)) timer_.cancel();
  }

  bool is_set() const { return action_ != nullptr; }

 private:
  asio::steady_timer timer_;
  std::shared_ptr<std::function<void()>> action_;
};

/// Turns signals into calls on the event loop. SIGHUP is left alone under nohup.
class SignalWatcher {
 public:
  SignalWatcher(asio::io_context& io, const std::vector<int>& signals,
                std::function<void(int)> on_signal)
      : signals_(io), on_signal_(std::move(on_signal)) {
    struct sigaction on_hang_up{};
    ::sigaction(SIGHUP, nullptr, &on_hang_up);
    for (const int signal : signals) {
      if (signal != SIGHUP || on_hang_up.sa_handler != SIG_IGN)
        signals_.add(signal, asio::signal_set::flags::restart);
    }
    await_signal();
  }

 private:
  void await_signal() {
    signals_.async_wait([this](const boost::system::error_code& cancelled, int signal) {
      if (cancelled) return;
      await_signal();
      on_signal_(signal);
    });
  }

  asio::signal_set signals_;
  std::function<void(int)> on_signal_;
};

/// Lets an object hand callbacks to Asio that do nothing once the object is gone.
class Lifetime {
 public:
  template <class Callback>
  auto guard(Callback callback) const {
    return [alive = std::weak_ptr(token_),
            callback = std::move(callback)](auto&&... arguments) mutable {
      if (!alive.expired()) callback(std::forward<decltype(arguments)>(arguments)...);
    };
  }

  /// For code that calls out, and must know afterwards whether its object still exists.
  std::weak_ptr<const void> watch() const { return token_; }

 private:
  std::shared_ptr<const bool> token_ = std::make_shared<const bool>();
};

}  // namespace dtrain::launch
