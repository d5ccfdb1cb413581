#include "launcher/agent/lease_feed.h"

#include <sys/socket.h>

#include "launcher/process/keeper_messages.h"
#include "runtime/ipc/wire.h"

namespace dtrain::launch {

void LeaseFeed::renew(Time until, int first_attempt, LeaseTerms terms) const {
  using std::chrono::nanoseconds;
  fence_->open_until(until);
  const std::string frame =
      wire::frame(wire::encode(keeper::Deadline{nanoseconds(until.time_since_epoch()).count(),
                                                first_attempt, nanoseconds(terms.term()).count()}));
  // So short a message is sent whole or not at all, and the next one makes up for it.
  ::send(ends_.first.get(), frame.data(), frame.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace dtrain::launch
