#pragma once

#include <optional>
#include <stop_token>

#include "runtime/checkpoint/draft.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/transfer/server.h"

namespace dtrain::runtime {

/// Writes the next `bytes` from another node as a file that survives a power cut.
void receive_file(Connection& node, const fs::path& path, std::uint64_t bytes);

/// A connection to another node's TransferServer. Its calls block. They throw ConnectionError if
/// that node has gone or lacks what is asked for, and std::system_error for this node's own disk.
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

  // These two are for the home of a folder.
  void read_file(const std::string& checkpoint, const std::string& file, std::uint64_t position,
                 std::span<char> bytes);
  Connection& begin_delivery(std::int64_t ticket, int ranks);

 private:
  Connection connection_;
  std::stop_token stop_;
  std::stop_callback<std::function<void()>> cut_off_;
};

/// The files of one checkpoint, read through its home's server.
class RemoteFiles final : public CheckpointFiles {
 public:
  /// `name` is that of the checkpoint's folder.
  RemoteFiles(const ServerEndpoint& home, std::string name)
      : home_(home.node, home.key), name_(std::move(name)) {}

  void read(const std::string& file, std::uint64_t position, std::span<char> bytes) override {
    home_.read_file(name_, file, position, bytes);
  }
  std::optional<fs::path> path_of(const std::string& /*file*/) const override { return {}; }

 private:
  Peer home_;
  std::string name_;
};

}  // namespace dtrain::runtime
