#include "launcher/output/rank_stream.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "runtime/ipc/sockets.h"

namespace dtrain::launch {
namespace {

// Falls back to a pipe where the system has no pty to give.
std::pair<UniqueFd, UniqueFd> make_pty() {
  UniqueFd master(::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  std::array<char, 64> name{};
  if (!master || ::unlockpt(master.get()) != 0 ||
      ::ptsname_r(master.get(), name.data(), name.size()) != 0) {
    return make_pipe();
  }
  UniqueFd slave(::open(name.data(), O_RDWR | O_NOCTTY | O_CLOEXEC));
  termios mode{};
  if (!slave || ::tcgetattr(slave.get(), &mode) != 0) return make_pipe();
  mode.c_oflag &= ~static_cast<tcflag_t>(OPOST);  // the real terminal turns \n into \r\n
  ::tcsetattr(slave.get(), TCSANOW, &mode);
  return {std::move(master), std::move(slave)};
}

void set_size(int terminal, TerminalSize size) {
  const winsize window{.ws_row = static_cast<unsigned short>(size.rows),
                       .ws_col = static_cast<unsigned short>(size.columns)};
  ::ioctl(terminal, TIOCSWINSZ, &window);
}

}  // namespace

RankStream::Ends RankStream::make_ends(std::optional<TerminalSize> terminal) {
  auto [read_end, write_end] = terminal ? make_pty() : make_pipe();
  if (terminal) set_size(read_end.get(), *terminal);
  return {std::move(read_end), std::move(write_end)};
}

RankStream::RankStream(asio::io_context& io, Ends ends, OnBytes on_bytes, Throttle throttle)
    : read_end_(io, ends.read.release()),
      write_end_(std::move(ends.write)),
      on_bytes_(std::move(on_bytes)),
      throttle_(std::move(throttle)) {
  read_end_.non_blocking(true);
  await_bytes();
}

void RankStream::drain() {
  // The most that a pipe can hold. The rank's children may go on writing for ever.
  constexpr std::size_t kPipeCapacity = 1 << 20;
  std::size_t total = 0;
  while (total < kPipeCapacity) {
    const std::size_t count = read_some();
    if (count == 0) break;
    total += count;
  }
}

void RankStream::resize(TerminalSize size) { set_size(read_end_.native_handle(), size); }

void RankStream::await_bytes() {
  throttled_ = false;
  if (!read_end_.is_open()) return;
  read_end_.async_wait(asio::posix::stream_descriptor::wait_read,
                       lifetime_.guard([this](const boost::system::error_code&) {
                         read_some();
                         throttled_ = read_end_.is_open();
                         if (throttled_) throttle_(lifetime_.guard([this] { await_bytes(); }));
                       }));
}

std::size_t RankStream::read_some() {
  if (!read_end_.is_open()) return 0;
  std::array<char, 65536> buffer;
  const ssize_t count = ::read(read_end_.native_handle(), buffer.data(), buffer.size());
  if (count > 0) {
    on_bytes_({buffer.data(), static_cast<std::size_t>(count)});
    return static_cast<std::size_t>(count);
  }
  // A pty reports its end as EIO.
  if (count == 0 || (errno != EAGAIN && errno != EINTR)) read_end_.close();
  return 0;
}

}  // namespace dtrain::launch
