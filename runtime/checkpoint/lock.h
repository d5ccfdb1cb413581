#pragma once

#include <thread>

#include "dtrain/files.h"

// Keeps two jobs from writing one checkpoint folder. The kernel's locks would not do: some network
// file systems have none, and others keep that of a machine which has crashed.
//
// Each job puts an empty file into the folder, whose name says who it is, and backs off if it finds
// another job's. A holder on this machine counts for as long as its process lives. One on another
// machine counts for as long as it keeps touching its file.
namespace dtrain::runtime {

inline constexpr const char* kOwnerName = ".dtrain-owner.json";

/// A name that no other process has had, on any machine.
std::string unique_name_of(int pid);

struct LockHolder {
  std::string launch;
  int attempt = 0;
  /// The process that finishes the saves, and so holds the lock between attempts.
  int keeper = 0;
};

struct LockResult {
  bool is_busy = false;
  fs::path file;  ///< Empty if it is busy, or if the folder cannot be written.
};

/// Makes the folder if need be. It may wait some seconds to see whether a holder is alive.
LockResult lock_folder(const fs::path& folder, const LockHolder& holder);

/// Removes the locks of other holders, which must be known to be dead, from beside `file`.
void remove_dead_locks(const fs::path& file);

/// Whether another launch has taken the folder, as it may from a holder that was frozen.
bool is_taken_away(const fs::path& file, const std::string& launch);

/// Keeps touching a lock's file, and removes it in the end.
class HeldLock {
 public:
  explicit HeldLock(fs::path file);
  ~HeldLock();
  HeldLock(const HeldLock&) = delete;
  HeldLock& operator=(const HeldLock&) = delete;

 private:
  fs::path file_;
  std::stop_source stop_;
};

}  // namespace dtrain::runtime
