#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "dtrain/files.h"

namespace dtrain::detail {

/// This rank's place for snapshots in memory that its agent holds, and that so outlives the rank
/// but not the job. There are two slots, written in turn: a rank that dies while it writes one
/// leaves the other.
class SnapshotMemory {
 public:
  struct Snapshot {
    std::int64_t step = 0;  ///< 0 if there is none.
    std::string content;
  };

  /// Null without such an agent, or while another one is open in this process. Snapshots that were
  /// written under another `owner` are not found.
  static std::unique_ptr<SnapshotMemory> open(const std::string& owner);

  SnapshotMemory(UniqueFd file, std::int64_t index, const std::string& owner);
  ~SnapshotMemory();
  SnapshotMemory(const SnapshotMemory&) = delete;
  SnapshotMemory& operator=(const SnapshotMemory&) = delete;

  /// Does nothing if there is no room.
  void write(std::int64_t step, const std::vector<std::string_view>& pieces);
  Snapshot read_latest() const;

 private:
  struct Header {
    std::uint64_t owner = 0;
    std::int64_t step = 0;
    std::uint64_t bytes = 0;
  };

  off_t start_of(int slot) const;
  Header header_of(int slot) const;
  int later_slot() const { return header_of(1).step > header_of(0).step ? 1 : 0; }

  UniqueFd file_;
  std::int64_t index_;
  std::uint64_t owner_;
};

}  // namespace dtrain::detail
