#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include <boost/asio/posix/stream_descriptor.hpp>

#include "dtrain/files.h"
#include "launcher/event_loop.h"

namespace dtrain::launch {

/// Framed messages, and descriptors with them, over a stream socket. Sending never blocks.
/// A callback may destroy the channel.
class Channel {
 public:
  /// May throw wire::MalformedMessage, which closes the channel.
  using OnMessage =
      std::function<void(std::string_view message, std::vector<UniqueFd> descriptors)>;
  using OnClosed = std::function<void()>;

  Channel(asio::io_context& io, UniqueFd socket, OnMessage on_message, OnClosed on_closed);

  void send(const std::string& message, std::vector<UniqueFd> descriptors = {});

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
  std::string incoming_;
  std::vector<UniqueFd> incoming_descriptors_;
  std::deque<Outgoing> outgoing_;
  Lifetime lifetime_;
};

}  // namespace dtrain::launch
