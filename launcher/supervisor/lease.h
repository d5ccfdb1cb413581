#pragma once

#include <algorithm>

#include "launcher/clock.h"

namespace dtrain::launch {

/// A node's right to run ranks, which it must keep renewing.
///
/// The coordinator gives a node up `timeout` after the last ping that it received. The node gives
/// itself up sooner, counting from when it *sent* the last ping that was answered. However late
/// messages are, a cut-off node has therefore killed its ranks before they are started elsewhere.
class Lease {
 public:
  /// `asked_at` is when the node asked to join.
  Lease(Duration timeout, Time asked_at) : timeout_(timeout), renewed_at_(asked_at) {}

  Duration ping_interval() const { return timeout_ / 10; }
  Duration term() const { return timeout_ * 4 / 5; }

  void renew(Time ping_sent_at) { renewed_at_ = std::max(renewed_at_, ping_sent_at); }
  Time expiry() const { return renewed_at_ + term(); }

 private:
  Duration timeout_;
  Time renewed_at_;
};

}  // namespace dtrain::launch
