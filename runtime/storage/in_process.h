#pragma once

#include <functional>

#include "runtime/storage/channel.h"

namespace dtrain::runtime {

/// For a rank without an agent: a channel to a SnapshotStore of its own. No restart could use its
/// snapshots, so each goes to the disk and is then freed. `warn` is called from `receive`.
std::unique_ptr<Channel> make_in_process_channel(std::function<void(const std::string&)> warn);

/// `status`, or 1 in place of 0 if such a rank has lost the last checkpoint of a folder. It is
/// applied by itself when the process calls `exit`.
int status_after_saves(int status);

}  // namespace dtrain::runtime
