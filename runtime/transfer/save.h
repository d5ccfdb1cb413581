#pragma once

#include <stop_token>

#include "runtime/checkpoint/draft.h"
#include "runtime/checkpoint/fence.h"
#include "runtime/checkpoint/rank_file.h"
#include "runtime/transfer/peer.h"

// From the ranks' snapshots to a checkpoint on the disk. Every node writes its own ranks' files if
// it shares the home's file system, and streams them to the home if not. These calls block until
// the checkpoint is complete or has failed, so they belong on a thread of their own.
namespace dtrain::runtime {

/// Opens the files of one rank's snapshot, with the pieces that are to be stored.
using OpenFiles = std::function<std::vector<RankFile>()>;

/// One node's part in a save.
struct SaveRequest {
  std::int64_t ticket = 0;  ///< The same on all nodes, and greater than that of any earlier save.
  CheckpointInfo info;
  fs::path folder;  ///< As the home calls it.
  Retention keep;
  std::map<int, OpenFiles> snapshots;  ///< By rank.
  std::shared_ptr<const Fence> fence = std::make_shared<Fence>();
  fs::path lock;  ///< The home's, and whose it is.
  std::string launch;
  std::shared_ptr<FrozenChecks> checks = std::make_shared<FrozenChecks>();
  /// If set, a node that streams its files to the home leaves them here too, for the mirror.
  fs::path outbox;
};

struct SaveResult {
  bool is_saved = false;
  /// What to tell the user. It is empty if all went well, or if another node knows the cause.
  std::string warning;
};

/// `server` may be null if all ranks are on this node.
SaveResult save_at_home(const SaveRequest& request, TransferServer* server,
                        const std::stop_token& stop);

SaveResult save_from_afar(const SaveRequest& request, const ServerEndpoint& home,
                          const std::stop_token& stop);

}  // namespace dtrain::runtime
