#pragma once

#include "runtime/snapshot/share.h"

// Files of a snapshot that are read out of the program's own tensors, while the program waits. They
// fill frozen files, and go straight to the disk where there is no memory for a snapshot.
namespace dtrain::runtime {

/// Fills `bytes` from that place in one of the share's tensors.
using TensorSource = std::function<void(Share::Origin from, std::span<char> bytes)>;

struct LiveFile {
  /// `pieces` are those of the share that it has.
  static LiveFile of(const FileName& name, const Share& share,
                     const std::vector<std::size_t>& pieces, const TensorSource& source);

  std::string id;
  std::uint64_t bytes = 0;
  ByteSource read;
};

/// Lets the thread that saves read a rank's live files, whichever process it is in.
class LiveServer {
 public:
  /// Throws std::runtime_error.
  explicit LiveServer(std::vector<LiveFile> files);

  /// What `open_live_files` needs.
  const std::string& name() const { return name_; }
  /// Answers the next request, if one comes within a moment.
  void serve();

 private:
  std::vector<LiveFile> files_;
  std::string name_;
  UniqueFd listener_;
  std::optional<Connection> client_;
  std::string buffer_;
};

/// One thread at a time may use them. They throw std::system_error once the rank has gone.
std::vector<RankFile> open_live_files(const std::string& server, Selection selection);

}  // namespace dtrain::runtime
