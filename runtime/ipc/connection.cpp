#include "runtime/ipc/connection.h"

#include <sys/sendfile.h>
#include <sys/socket.h>

#include <array>
#include <csignal>

namespace dtrain::runtime {
namespace {

[[noreturn]] void throw_ended(ssize_t result) {
  throw ConnectionError(result < 0 && errno == EAGAIN ? "it does not answer"
                                                      : "the connection closed");
}

}  // namespace

Connection::Connection(UniqueFd socket, std::chrono::milliseconds patience)
    : socket_(std::move(socket)), patience_(patience) {
  limit_waits(socket_.get(), patience);
}

void Connection::shake_hands(Handshake::Side side, const std::string& key) {
  const bool is_server = side == Handshake::Side::kServer;
  if (is_server)
    limit_waits(socket_.get(), std::min<std::chrono::milliseconds>(Handshake::kTime, patience_));
  Handshake handshake(side, key);
  write(wire::frame(handshake.greeting()));
  handshake.on_greeting(receive_frame(Handshake::kMostBytes));
  // The server speaks last, so a stranger gets nothing to test guesses against.
  if (!is_server) write(wire::frame(handshake.sign("")));
  if (!handshake.verify(receive_frame(Handshake::kMostBytes)))
    throw ConnectionError("it does not have the job's secret");
  if (is_server) write(wire::frame(handshake.sign("")));
  limit_waits(socket_.get(), patience_);
}

void Connection::write(std::string_view bytes) {
  if (!send_all(socket_.get(), bytes)) throw_ended(-1);
}

void Connection::write_from(int file, std::uint64_t position, std::uint64_t count) {
  // sendfile has no MSG_NOSIGNAL.
  sigset_t broken_pipe;
  ::sigemptyset(&broken_pipe);
  ::sigaddset(&broken_pipe, SIGPIPE);
  ::pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
  const auto end = static_cast<off_t>(position + count);
  for (auto at = static_cast<off_t>(position); at < end;) {
    const ssize_t sent = ::sendfile(socket_.get(), file, &at, static_cast<std::size_t>(end - at));
    if (sent == 0 || (sent < 0 && errno != EINTR)) throw_ended(sent);
  }
}

std::string Connection::receive_frame(std::uint64_t limit) {
  std::array<char, wire::kFrameHeaderBytes> header;
  read(header);
  const std::uint64_t size = wire::decode<wire::FrameHeader>({header.data(), header.size()}).size;
  if (size > limit) throw ConnectionError("a message is too long");
  std::string frame;
  read(size, [&](std::string_view part) { frame += part; });
  return frame;
}

void Connection::read(std::span<char> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::recv(socket_.get(), bytes.data(), bytes.size(), 0);
    if (count == 0 || (count < 0 && errno != EINTR)) throw_ended(count);
    bytes = bytes.subspan(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }
}

void Connection::read(std::uint64_t count, const ByteSink& write) {
  constexpr std::uint64_t kBytesThatStayInTheCache = 256 << 10;
  std::string block;
  for (std::uint64_t left = count; left > 0; left -= block.size()) {
    block.resize(std::min(left, kBytesThatStayInTheCache));
    read(block);
    write(block);
  }
}

void Connection::shut_down() const { ::shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace dtrain::runtime
