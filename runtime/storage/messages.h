#pragma once

#include "runtime/rank/error_file.h"
#include "runtime/transfer/recovery.h"

// What a rank's session and its agent say to each other over their channel.
namespace dtrain::runtime::channel {

struct Hello {
  int version = 0;
  std::int64_t attempt = 0;
  std::int64_t local_rank = 0;
};
struct Welcome {
  std::string address;  ///< At which the job's other nodes reach this one.
};

/// What rank 0 tells the others of a checkpoint folder. Its store fills in the last three fields.
struct Home {
  fs::path folder;
  Retention keep;
  fs::path metrics;  ///< The folder of the training's metrics.
  std::string launch;
  fs::path lock;  ///< That the store is to hold.
  std::string series;
  std::int64_t first_number = 0;
  ServerEndpoint server;  ///< Without a port if all ranks share one store.
};

struct Place {
  int rank = 0;
  int world_size = 1;
  int ranks_here = 1;  ///< That share this rank's store.
  std::string config;
  ListeningAddress address;
};

struct Open {
  Home home;
  Place place;
};

/// The snapshot that an earlier attempt committed, as far as this node holds it.
struct Committed {
  std::int64_t number = 0;
  CheckpointInfo info;
  std::map<std::string, fs::path> files;  ///< By id.
  bool is_saved = false;
  bool is_being_saved = false;
};

struct Opened {
  Home home;
  std::optional<Committed> committed;
  std::optional<KnownCheckpoint> known;
  std::optional<RecoveryOffer> recovery;
  std::string error;
};

struct SlotLent {
  int slot = 0;
  fs::path path;
};

struct SlotFilled {
  CheckpointInfo info;  ///< Without the config, which the store has already.
  bool is_for_disk = false;
  bool is_transient = false;
  std::string live_server;  ///< In place of the slot, if the rank had no memory for that.
  int slot = 0;
  std::int64_t number = 0;
};

struct Save {
  std::int64_t number = 0;
};
struct Saved {
  std::int64_t number = 0;
  bool is_saved = false;
};

/// The files that the rank's next snapshots have beside their slots.
struct KeepFrozen {
  std::vector<std::string> ids;
};
struct FrozenFile {
  fs::path path;
  bool is_filled = false;
};
using FrozenFiles = std::vector<FrozenFile>;

/// Encoded, by folder. The store adds a rank's to those that it has, or tells all on a Recall.
using Owners = std::map<std::string, std::string>;
struct Recall {};

struct Close {};

struct Restored {
  bool is_accepted = false;
};
struct LostPeer {
  bool is_silent = false;
};

using Request = std::variant<Hello, Open, SlotFilled, Save, KeepFrozen, Owners, Recall, Close,
                             Restored, LostPeer, RecordedError>;
using Reply = std::variant<Welcome, Opened, SlotLent, Saved, FrozenFiles, Owners>;

}  // namespace dtrain::runtime::channel
