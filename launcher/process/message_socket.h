#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include <boost/asio/posix/stream_descriptor.hpp>

#include "dtrain/files.h"
#include "launcher/event_loop.h"
#include "runtime/ipc/wire.h"

namespace dtrain::launch {

/// Framed messages, and descriptors with them, over a stream socket. Sending never blocks.
/// A callback may destroy the socket.
class MessageSocket {
 public:
  /// May throw wire::MalformedMessage, which closes the socket.
  using OnMessage =
      std::function<void(std::string_view message, std::vector<UniqueFd> descriptors)>;
  using OnClosed = std::function<void()>;

  static constexpr std::size_t kMaxMessageBytes = 64 << 20;

  MessageSocket(asio::io_context& io, UniqueFd socket, OnMessage on_message, OnClosed on_closed);

  void send(const std::string& message, std::vector<UniqueFd> descriptors = {});

  /// A peer that announces a longer message is cut off.
  void limit_messages_to(std::size_t bytes) { limit_ = bytes; }

 private:
  struct Outgoing {
    std::string bytes;
    std::size_t sent = 0;
    std::vector<UniqueFd> descriptors;
  };

  void await_input();
  void receive();
  void deliver();
  void flush();
  void close();

  asio::posix::stream_descriptor socket_;
  OnMessage on_message_;
  OnClosed on_closed_;
  std::size_t limit_ = kMaxMessageBytes;
  wire::Frames incoming_;
  std::vector<UniqueFd> incoming_descriptors_;
  std::deque<Outgoing> outgoing_;
  Lifetime lifetime_;
};

}  // namespace dtrain::launch
