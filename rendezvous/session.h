#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace dtrain::store {

using ClientId = std::uint64_t;

/// Gives a reply to a client. It must not call back into whatever replies.
using Send = std::function<void(ClientId, std::string_view reply)>;

/// One connection's side of one of the protocols on the store's port. It does no I/O, and its
/// destructor tells the protocol's state that the client has gone.
class Session {
 public:
  enum class Stage {
    kGreeting,  ///< The client has yet to show that it speaks the protocol.
    kInsideRequest,
    kIdle,
    kOver,  ///< The connection is to be closed once its replies are out.
  };

  Session() = default;
  virtual ~Session() = default;
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  /// Consumes `input` up to the end of the next request and answers that, or consumes it all.
  /// Throws ProtocolError if the client must be disconnected.
  virtual void receive(std::string_view& input) = 0;

  virtual Stage stage() const = 0;
};

}  // namespace dtrain::store
