#pragma once

#include <functional>

#include "runtime/channel.h"

namespace dtrain::runtime {

/// For a rank without an agent: a channel to a SnapshotStore of its own. No restart could use its
/// snapshots, so each goes to the disk and is then freed. `warn` is called from `receive`.
std::unique_ptr<Channel> make_in_process_channel(std::function<void(const std::string&)> warn);

/// Where such a rank listens for the other ranks of its job, as the `listen` field of a message.
/// `master_addr` is the address that they all reach.
Json choose_listening_address(const std::string& master_addr);

}  // namespace dtrain::runtime
