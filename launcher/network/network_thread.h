#pragma once

#include <future>
#include <memory>
#include <optional>
#include <thread>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>

#include "launcher/event_loop.h"

namespace dtrain::launch {

/// A second event loop, for heartbeats. Nothing that can block runs on it, so a node stays alive to
/// the others while its main loop waits for a disk or starts processes.
class NetworkThread {
 public:
  NetworkThread() = default;
  ~NetworkThread();
  NetworkThread(const NetworkThread&) = delete;
  NetworkThread& operator=(const NetworkThread&) = delete;

  /// The thread starts with the first call.
  asio::io_context& io();

  /// Returns when `work` has run there, and throws what it throws.
  void run_and_wait(const std::function<void()>& work);

 private:
  std::optional<asio::io_context> io_;
  std::thread thread_;
};

/// Owns an object that is made, used and destroyed only on the network thread.
template <class Object>
class OnNetworkThread {
 public:
  /// The object's constructor gets that thread's event loop, and then the arguments.
  template <class... Arguments>
  explicit OnNetworkThread(NetworkThread& thread, Arguments&&... arguments) : thread_(thread) {
    thread_.run_and_wait([&] {
      object_ = std::make_unique<Object>(thread_.io(), std::forward<Arguments>(arguments)...);
    });
  }
  ~OnNetworkThread() {
    thread_.run_and_wait([this] { object_.reset(); });
  }
  OnNetworkThread(const OnNetworkThread&) = delete;
  OnNetworkThread& operator=(const OnNetworkThread&) = delete;

  /// Calls `use` with the object, after all earlier calls.
  template <class Use>
  void post(Use use) {
    asio::post(thread_.io(),
               [object = object_.get(), use = std::move(use)]() mutable { use(*object); });
  }

 private:
  NetworkThread& thread_;
  std::unique_ptr<Object> object_;
};

/// Turns `callback` into one that any thread may call. It then runs on `io`, unless `lifetime` has
/// ended by then.
template <class Callback>
auto relay_to(asio::io_context& io, const Lifetime& lifetime, Callback callback) {
  return [&io, guarded = lifetime.guard(std::move(callback))](auto... arguments) {
    asio::post(io, std::bind_front(guarded, std::move(arguments)...));
  };
}

}  // namespace dtrain::launch
