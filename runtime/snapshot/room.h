#pragma once

#include <cstdint>
#include <stdexcept>

namespace dtrain::runtime {

/// The machine or the cgroup cannot spare that much. The message says how much it can.
class NoRoom : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Takes memory for snapshots and their copies only while enough is left for the training. The
/// kernel would not refuse it at a cgroup's limit, but kill a process. Its methods throw NoRoom.
class Room {
 public:
  /// `ranks` are those that share this node.
  explicit Room(int ranks = 0);

  void require(std::uint64_t bytes) const;
  /// Makes a file in memory that large, with all of its pages. If it cannot, the file is as it was.
  void grow(int file, std::uint64_t bytes) const;

 private:
  int ranks_;
  std::int64_t first_peak_;
};

}  // namespace dtrain::runtime
