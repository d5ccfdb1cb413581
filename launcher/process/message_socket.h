#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include <boost/asio/posix/stream_descriptor.hpp>

#include "launcher/event_loop.h"
#include "runtime/ipc/fields.h"
#include "runtime/ipc/inbox.h"
#include "runtime/ipc/sockets.h"

namespace dtrain::launch {

/// What is done with a socket's messages. It may throw wire::MalformedMessage, which closes that.
struct Receiver {
  std::function<void(Inbox::Message&)> take;
  bool takes_lines = false;
};

/// Gives `take` each frame as a `Message`, with its descriptors if it wants those.
template <class Message>
Receiver frames_of(auto take) {
  return {[take](Inbox::Message& frame) {
    if constexpr (std::invocable<decltype(take), Message, std::vector<UniqueFd>>) {
      take(wire::decode<Message>(frame.bytes), std::move(frame.descriptors));
    } else {
      take(wire::decode<Message>(frame.bytes));
    }
  }};
}

/// Gives `take` each line of JSON as one of the variant `Message`.
template <class Message>
Receiver lines_of(auto take) {
  return {[take](const Inbox::Message& line) { take(read_message<Message>(line.bytes)); }, true};
}

/// Messages, and descriptors with them, over a stream socket. Sending never blocks. A callback may
/// destroy the socket.
class MessageSocket {
 public:
  static constexpr std::size_t kMaxMessageBytes = 64 << 20;

  MessageSocket(asio::io_context& io, UniqueFd socket, Receiver receiver,
                std::function<void()> on_closed);

  template <class Message>
  void send(const Message& message, std::vector<UniqueFd> descriptors = {}) {
    const std::string frame = wire::frame(wire::encode(message), descriptors.size());
    write(frame, std::move(descriptors));
  }
  void send_line(const Json& message, std::vector<UniqueFd> descriptors = {}) {
    write(to_text(message) + '\n', std::move(descriptors));
  }
  void write(std::string bytes, std::vector<UniqueFd> descriptors = {});

  /// Delivers what has arrived, but no more than a socket can hold, so that a peer which keeps
  /// sending cannot hold up the event loop. Returns whether more may come.
  bool drain();

  /// A peer that begins a longer message is cut off.
  void limit_messages_to(std::size_t bytes) { limit_ = bytes; }

  int fd() { return socket_.native_handle(); }

 private:
  struct Outgoing {
    std::string bytes;
    std::size_t sent = 0;
    std::vector<UniqueFd> descriptors;
  };

  void await_input();
  void flush();

  asio::posix::stream_descriptor socket_;
  Receiver receiver_;
  std::function<void()> on_closed_;
  std::size_t limit_ = kMaxMessageBytes;
  Inbox inbox_;
  std::deque<Outgoing> outgoing_;
  Lifetime lifetime_;
};

/// A vector of these, which an initializer list cannot make.
std::vector<UniqueFd> descriptors_of(std::same_as<UniqueFd> auto... each) {
  std::vector<UniqueFd> all;
  (all.push_back(std::move(each)), ...);
  return all;
}

}  // namespace dtrain::launch
