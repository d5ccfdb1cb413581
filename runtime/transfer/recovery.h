#pragma once

#include <memory>

#include "runtime/checkpoint/reader.h"
#include "runtime/transfer/peer.h"

// Reading a snapshot whose parts are spread over the nodes that have survived. These calls block,
// and throw as a Peer does.
namespace dtrain::runtime {

/// What an agent tells its ranks of the state that other nodes hold.
struct RecoveryOffer {
  Recovery recovery;
  std::string key;
  CopyEndpoint own_node;
  std::map<std::string, fs::path> files_here;  ///< By id.
  fs::path metrics;                            ///< Where the folder's belong on this node.
};

/// Places the pieces that are not shared. One rank does that for all, as it asks every source.
Manifest index_own_pieces(const RecoveryOffer& offer);

/// Adds the shared pieces to that index, from this node if it has them.
CheckpointReader open_recovered(const RecoveryOffer& offer, Manifest own_pieces);

/// Gives this node the metrics that `from` has with that state, unless it has those already.
void bring_metrics_home(const RecoveryOffer& offer, const CopyEndpoint& from,
                        const HeldState& state);

/// Writes the snapshot as a checkpoint.
void save_recovered(const Recovery::Snapshot& snapshot, const std::string& key,
                    const CheckpointFolder& folder, const std::stop_token& stop);

/// The node that has rank 0's part, and with it the metrics.
const CopyEndpoint& source_of_metrics(const Recovery::Snapshot& snapshot);

}  // namespace dtrain::runtime
