#pragma once

#include <functional>

#include "dtrain/json.h"
#include "runtime/session/ownership.h"

// Rank 0's dealings with the disk about whose folder it is. docs/python/trainings.md has the rules.
namespace dtrain::runtime {

/// "<id>:<digest of the launcher's command>", the same in every attempt.
inline constexpr const char* kLaunchVariable = "DTRAIN_LAUNCH";
/// Set if the run directory is there only for the sake of an output flag, and holds no checkpoints.
inline constexpr const char* kUnnamedRunVariable = "DTRAIN_RUN_IS_UNNAMED";

Launch current_launch();

/// Where the first training goes that names no folder.
fs::path default_folder();

/// What all ranks are told of a claim.
struct Claim {
  fs::path folder;
  fs::path metrics;  ///< The folder of its metrics.jsonl.
  Owner owner;
  std::optional<Owner> last_owner;
};

struct ClaimRequest {
  fs::path folder;  ///< Empty for the default folder, or one beside it.
  bool has_metrics = true;
  int keeper = 0;
  /// What other nodes know of the owners, by folder. This node may not have been rank 0's before.
  std::map<std::string, Owner> remembered;
  Training training;
  /// Whether the training could go on from a folder that has no owner.
  std::function<bool(const fs::path& folder)> fits;
};

class FolderClaim {
 public:
  /// Chooses a folder and locks it. Throws InputError, and has then changed no file.
  explicit FolderClaim(const ClaimRequest& request);
  ~FolderClaim();
  FolderClaim(const FolderClaim&) = delete;
  FolderClaim& operator=(const FolderClaim&) = delete;

  const Claim& claim() const { return claim_; }

  /// Locks the folder again if it is not, and returns the lock's file. Throws InputError.
  const fs::path& lock();
  void unlock();
  /// The agent has the lock too, and will hold it for the next attempt.
  void leave_lock();

  /// Makes the training the folder's owner. A disk that cannot be written is left for a save to
  /// report.
  void record(const Owner& owner);
  /// The training has stopped on a signal, so this process may go on with it later.
  void offer_again() const;

 private:
  void choose_default(const ClaimRequest& request);
  bool try_lock();
  void choose_metrics();

  Claim claim_;
  int keeper_;
  fs::path lock_;
  std::string note_;
  bool has_made_folder_ = false;
  bool is_default_;
  bool is_listed_ = true;
  bool is_recorded_ = false;
};

/// Where a process without a training writes its metrics, so as not to touch those of another.
fs::path folder_for_lone_metrics(const std::string& command);

/// Writes a line of dtrain's own to stderr.
void tell_user(const std::string& line);

}  // namespace dtrain::runtime
