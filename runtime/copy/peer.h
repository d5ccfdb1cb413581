#pragma once

#include <optional>
#include <stop_token>

#include "runtime/checkpoint/draft.h"
#include "runtime/checkpoint/rank_file.h"
#include "runtime/copy/shelf.h"

// The protocol between a node that holds state and those who fetch it or leave a copy there. Both
// ends first prove a key that follows from the job's secret, without sending it. What comes after
// that is neither encrypted nor authenticated.
namespace dtrain::runtime {

std::string key_for_copies(const std::string& secret);

/// Answers one connection until it ends.
void serve_shelf(Shelf& shelf, const std::string& key, Connection client);

/// A connection to another node's shelf. Its calls block. They throw ConnectionError if that node
/// has gone or lacks what is asked for, and std::system_error for this node's own disk.
class Peer {
 public:
  /// A stop ends any call.
  Peer(const CopyEndpoint& endpoint, const std::string& key, const std::stop_token& stop = {});
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;

  /// Leaves a copy there, with the metrics from `shelf` if the part has rank 0. Returns the CPU
  /// seconds that the other node has spent.
  double leave_copy(const SnapshotPart& part, bool with_shared, const Shelf& shelf);

  /// Places the selected pieces of those ranks' files, and describes their snapshot.
  Manifest index(const SnapshotId& id, const std::vector<int>& ranks, Selection selection);
  void read(const SnapshotId& id, const std::string& file, std::uint64_t position,
            std::span<char> bytes);
  /// Adds those pieces to `draft`, and returns their part of its manifest.
  Manifest fetch_files(const SnapshotId& id, const std::vector<int>& ranks, Selection selection,
                       Draft& draft);

  /// What `identify_checkpoint` says of it there.
  std::uint32_t identify(const HeldCheckpoint& checkpoint);
  void fetch_checkpoint(const HeldCheckpoint& checkpoint, const CheckpointFolder& folder,
                        const std::shared_ptr<FrozenChecks>& checks);
  std::string fetch_metrics(const HeldState& state);

 private:
  Connection connection_;
  std::stop_token stop_;
  std::stop_callback<std::function<void()>> cut_off_;
};

/// Of the calling thread.
double cpu_seconds();

}  // namespace dtrain::runtime
