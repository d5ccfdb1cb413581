#include "launcher/process/message_socket.h"

namespace dtrain::launch {

MessageSocket::MessageSocket(asio::io_context& io, UniqueFd socket, Receiver receiver,
                             std::function<void()> on_closed)
    : socket_(io, socket.release()),
      receiver_(std::move(receiver)),
      on_closed_(std::move(on_closed)) {
  socket_.non_blocking(true);
  await_input();
}

void MessageSocket::write(std::string bytes, std::vector<UniqueFd> descriptors) {
  if (!socket_.is_open()) return;
  outgoing_.push_back({std::move(bytes), 0, std::move(descriptors)});
  if (outgoing_.size() == 1) flush();
}

void MessageSocket::await_input() {
  socket_.async_wait(asio::posix::stream_descriptor::wait_read,
                     lifetime_.guard([this](const auto&) { drain() ? await_input() : void(); }));
}

bool MessageSocket::drain() {
  if (!socket_.is_open()) return false;
  const auto alive = lifetime_.watch();
  Inbox::Read read = Inbox::Read::kSome;
  try {
    for (int reads = 0; reads < 8 && read == Inbox::Read::kSome; ++reads) {
      read = inbox_.read_from(fd(), /*waits=*/false);
      while (auto next =
                 receiver_.takes_lines ? inbox_.take_line(limit_) : inbox_.take_frame(limit_)) {
        std::function{receiver_.take}(*next);
        if (alive.expired() || !socket_.is_open()) return false;
      }
    }
  } catch (const wire::MalformedMessage&) {
    read = Inbox::Read::kClosed;
  }
  if (read != Inbox::Read::kClosed) return true;
  outgoing_.clear();
  socket_.close();
  std::exchange(on_closed_, nullptr)();
  return false;
}

void MessageSocket::flush() {
  while (!outgoing_.empty()) {
    Outgoing& next = outgoing_.front();
    const ssize_t count = send_with_descriptors(
        fd(), std::string_view(next.bytes).substr(next.sent), next.descriptors);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
      socket_.async_wait(asio::posix::stream_descriptor::wait_write,
                         lifetime_.guard([this](const boost::system::error_code&) { flush(); }));
      return;
    }
    if (count < 0) {
      // The reading side reports the end, after whatever the peer still sent.
      ::shutdown(fd(), SHUT_RDWR);
      return outgoing_.clear();
    }
    next.descriptors.clear();
    next.sent += static_cast<std::size_t>(count);
    if (next.sent == next.bytes.size()) outgoing_.pop_front();
  }
}

}  // namespace dtrain::launch
