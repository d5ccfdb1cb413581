#pragma once

#include <memory>

#include "launcher/supervisor/lease.h"
#include "runtime/checkpoint/fence.h"
#include "runtime/ipc/sockets.h"

namespace dtrain::launch {

/// Carries a node's lease to all that must stand still without it: the keeper, and the saves. It
/// bypasses the event loop, which a disk may be holding up.
class LeaseFeed {
 public:
  /// Any one thread at a time may call this. It never blocks.
  void renew(Time until, int first_attempt, LeaseTerms terms) const;

  UniqueFd take_keepers_end() { return std::move(ends_.second); }
  std::shared_ptr<const runtime::Fence> fence() const { return fence_; }

 private:
  std::pair<UniqueFd, UniqueFd> ends_ = make_socket_pair();
  std::shared_ptr<runtime::Fence> fence_ = std::make_shared<runtime::Fence>();
};

}  // namespace dtrain::launch
