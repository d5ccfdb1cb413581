#pragma once

#include "launcher/job/run_record.h"
#include "launcher/network/remote_nodes.h"

namespace dtrain::launch {

/// Keeps the coordinator's journal on a few members, so that its successor can get it from one.
/// Sending it to all would take time by the square of the job's size.
class Heirs {
 public:
  explicit Heirs(RemoteNodes& nodes) : nodes_(nodes) {}

  /// Call this when the members have changed.
  void appoint(const RunRecord& record) {
    constexpr std::size_t kHeirs = 3;
    const std::vector<NodeId> before = std::exchange(heirs_, nodes_.oldest_members(kHeirs));
    for (const NodeId heir : heirs_) {
      if (std::ranges::count(before, heir) == 0)
        nodes_.send(heir, protocol::JournalUpdate{/*is_whole=*/true, record.read_journal()});
    }
  }

  /// The journal has changed in more than its end.
  void dismiss_all() { heirs_.clear(); }

  void append(const protocol::Journal& lines) {
    for (const NodeId heir : heirs_)
      nodes_.send(heir, protocol::JournalUpdate{/*is_whole=*/false, lines});
  }

 private:
  RemoteNodes& nodes_;
  std::vector<NodeId> heirs_;
};

}  // namespace dtrain::launch
