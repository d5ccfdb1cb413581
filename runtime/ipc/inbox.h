#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "dtrain/files.h"
#include "runtime/ipc/wire.h"

namespace dtrain {

/// What has been read from a stream socket, to be taken in frames or in lines.
class Inbox {
 public:
  struct Message {
    std::string bytes;
    std::vector<UniqueFd> descriptors;
  };
  enum class Read { kSome, kNothing, kClosed };
  static constexpr std::uint64_t kAnySize = UINT64_MAX;

  /// Reads once. If it `waits`, then kNothing means that the socket's time for a read is up.
  Read read_from(int socket, bool waits);

  /// These two throw wire::MalformedMessage if the next message is longer than `limit`.
  std::optional<Message> take_frame(std::uint64_t limit = kAnySize);
  std::optional<Message> take_line(std::uint64_t limit);

  /// Nothing if the stream ends first, or its time for a read is up.
  std::optional<Message> await_frame(int socket);

 private:
  std::string bytes_;
  std::size_t taken_ = 0;
  std::vector<UniqueFd> descriptors_;
};

/// send(2) that attaches copies of `descriptors` to the first byte, and never raises SIGPIPE.
ssize_t send_with_descriptors(int socket, std::string_view bytes,
                              std::span<const UniqueFd> descriptors);

}  // namespace dtrain
