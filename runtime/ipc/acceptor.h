#pragma once

#include <cstring>
#include <functional>
#include <memory>

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/steady_timer.hpp>

#include "runtime/ipc/sockets.h"

namespace dtrain::runtime {

/// Accepts a listening socket's clients in an event loop, and outlasts any failure to do so. Only
/// the launcher may include this, since a rank has no Asio.
class Acceptor {
 public:
  Acceptor(boost::asio::io_context& io, UniqueFd listener, std::function<void(UniqueFd)> on_client,
           std::function<void(const std::string&)> on_problem = {})
      : listener_(io, listener.release()),
        pause_(io),
        on_client_(std::move(on_client)),
        on_problem_(std::move(on_problem)) {
    listener_.non_blocking(true);
    await_clients();
  }
  ~Acceptor() = default;
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;

  /// Returns whether none is left waiting.
  bool accept_waiting() {
    while (UniqueFd client = accept_from(listener_.native_handle())) on_client_(std::move(client));
    const int error = errno;
    if (error != EAGAIN && on_problem_) on_problem_(std::strerror(error));
    return error == EAGAIN;
  }

 private:
  using Flag = std::weak_ptr<const bool>;

  void await_clients() {
    listener_.async_wait(
        boost::asio::posix::descriptor_base::wait_read, [this, alive = Flag(alive_)](const auto&) {
          if (alive.expired()) return;
          if (accept_waiting()) return await_clients();
          pause_.expires_after(kPauseAfterFailedAccept);
          pause_.async_wait(
              [this, alive](const auto&) { alive.expired() ? void() : await_clients(); });
        });
  }

  boost::asio::posix::stream_descriptor listener_;
  boost::asio::steady_timer pause_;
  std::function<void(UniqueFd)> on_client_;
  std::function<void(const std::string&)> on_problem_;
  std::shared_ptr<const bool> alive_ = std::make_shared<const bool>();
};

}  // namespace dtrain::runtime
