#include "launcher/process/message_socket.h"

#include <array>
#include <cerrno>

#include "runtime/ipc/descriptor_passing.h"

namespace dtrain::launch {

MessageSocket::MessageSocket(asio::io_context& io, UniqueFd socket, OnMessage on_message,
                             OnClosed on_closed)
    : socket_(io, socket.release()),
      on_message_(std::move(on_message)),
      on_closed_(std::move(on_closed)) {
  socket_.non_blocking(true);
  await_input();
}

void MessageSocket::send(const std::string& message, std::vector<UniqueFd> descriptors) {
  if (!socket_.is_open()) return;
  outgoing_.push_back({wire::frame(message, descriptors.size()), 0, std::move(descriptors)});
  if (outgoing_.size() == 1) flush();
}

void MessageSocket::await_input() {
  socket_.async_wait(asio::posix::stream_descriptor::wait_read,
                     lifetime_.guard([this](const boost::system::error_code&) { receive(); }));
}

void MessageSocket::receive() {
  std::array<char, 65536> buffer;
  const ssize_t count =
      receive_with_descriptors(socket_.native_handle(), buffer, incoming_descriptors_);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return await_input();
  if (count <= 0) return close();
  incoming_.append({buffer.data(), static_cast<std::size_t>(count)});
  try {
    deliver();
  } catch (const wire::MalformedMessage&) {
    close();
  }
}

void MessageSocket::deliver() {
  const auto alive = lifetime_.watch();
  while (const auto frame = incoming_.take(limit_)) {
    if (frame->descriptors > incoming_descriptors_.size()) throw wire::MalformedMessage();
    const auto first = incoming_descriptors_.begin();
    const auto last = first + static_cast<std::ptrdiff_t>(frame->descriptors);
    std::vector<UniqueFd> descriptors(std::make_move_iterator(first),
                                      std::make_move_iterator(last));
    incoming_descriptors_.erase(first, last);
    OnMessage{on_message_}(frame->message, std::move(descriptors));
    if (alive.expired()) return;
  }
  await_input();
}

void MessageSocket::flush() {
  while (!outgoing_.empty()) {
    Outgoing& next = outgoing_.front();
    const ssize_t count = send_with_descriptors(
        socket_.native_handle(), std::string_view(next.bytes).substr(next.sent), next.descriptors);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
      socket_.async_wait(asio::posix::stream_descriptor::wait_write,
                         lifetime_.guard([this](const boost::system::error_code&) { flush(); }));
      return;
    }
    if (count < 0) {
      // The reading side reports the end, after whatever the peer still sent.
      ::shutdown(socket_.native_handle(), SHUT_RDWR);
      return outgoing_.clear();
    }
    next.descriptors.clear();
    next.sent += static_cast<std::size_t>(count);
    if (next.sent == next.bytes.size()) outgoing_.pop_front();
  }
}

void MessageSocket::close() {
  outgoing_.clear();
  socket_.close();
  OnClosed{on_closed_}();
}

}  // namespace dtrain::launch
