#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <boost/asio/posix/stream_descriptor.hpp>

#include "dtrain/files.h"
#include "dtrain/terminal.h"
#include "launcher/event_loop.h"

namespace dtrain::launch {

/// Reads one rank's stdout or stderr, from a pipe or, where the rank is to see a terminal, a pty.
class RankStream {
 public:
  using OnBytes = std::function<void(std::string_view)>;
  /// Must call its argument, now or later, when more bytes are welcome.
  using Throttle = std::function<void(std::function<void()>)>;

  struct Ends {
    UniqueFd read;
    UniqueFd write;
  };

  /// What is written to these waits until a RankStream is made of them.
  static Ends make_ends(std::optional<TerminalSize> terminal);

  RankStream(asio::io_context& io, Ends ends, OnBytes on_bytes, Throttle throttle);

  /// The end that the rank writes to.
  UniqueFd take_write_end() { return std::move(write_end_); }

  /// Hands over what has been written so far, whatever the throttle says.
  void drain();

  /// Whether reading waits for the throttle, and so the rank may be waiting too.
  bool is_throttled() const { return throttled_; }

  void resize(TerminalSize size);

 private:
  void await_bytes();
  std::size_t read_some();

  asio::posix::stream_descriptor read_end_;
  UniqueFd write_end_;
  OnBytes on_bytes_;
  Throttle throttle_;
  bool throttled_ = false;
  Lifetime lifetime_;
};

}  // namespace dtrain::launch
