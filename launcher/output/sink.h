#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <system_error>
#include <thread>

#include "launcher/event_loop.h"

namespace dtrain::launch {

/// Writes to one of the launcher's own descriptors without ever blocking the event loop.
///
/// This takes a thread. The descriptor is shared with other programs, so it cannot be made
/// non-blocking, and a file on a hung mount would block even then.
class Sink {
 public:
  struct Status {
    std::size_t backlog = 0;
    std::uint64_t lost = 0;  ///< Bytes dropped since `error`.
    std::error_code error;
  };

  /// `on_progress` runs on the event loop after some of the backlog was written or dropped.
  Sink(asio::io_context& io, int fd, std::function<void()> on_progress);
  ~Sink();
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;

  void write(std::string_view bytes);
  Status status() const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::thread writer_;  // started by the first write
  Lifetime lifetime_;
};

}  // namespace dtrain::launch
