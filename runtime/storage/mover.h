#pragma once

#include <future>

#include "runtime/ipc/background.h"
#include "runtime/transfer/save.h"

namespace dtrain::runtime {

/// How the saves of one folder get to its home.
struct SaveRoute {
  bool is_home = false;
  std::shared_ptr<TransferServer> server;  ///< At the home, if other nodes take part.
  ServerEndpoint home;                     ///< On those other nodes.
  std::shared_future<void> last_save;
};

/// All that a node's snapshots need of disks and networks, so that the simulation can stand in for
/// those. No call blocks. Each result comes back on the caller's thread, unless this is gone.
class Mover {
 public:
  template <class Result>
  using Then = std::function<void(const Result&)>;

  virtual ~Mover() = default;

  /// Gives the route of a home its server. Throws std::system_error.
  virtual void serve(SaveRoute& route, const ListeningAddress& address, const fs::path& folder) = 0;
  /// It begins once the route's earlier saves have ended.
  virtual void save(SaveRoute& route, const SaveRequest& request, std::stop_token stop,
                    Then<SaveResult> then) = 0;

  /// Serves the shelf to the other nodes. The endpoint has no port if that cannot be done.
  virtual ServerEndpoint serve(const std::string& address) = 0;
  virtual void list(Then<std::vector<HeldCheckpoint>> then) = 0;
  /// Carries out a CopySnapshot of that `part`, a CopyCheckpoint or a SaveFromCopies.
  virtual void copy(const CopyCommand& order, const SnapshotPart& part, std::stop_token stop,
                    Then<CopyEnded> then) = 0;

  const std::shared_ptr<Shelf> shelf = std::make_shared<Shelf>();
};

/// The real one, with a thread for each piece of work. Copies take their share of the `cores`.
std::unique_ptr<Mover> make_mover(Background::Post post, const std::string& secret = "",
                                  int cores = 1);

}  // namespace dtrain::runtime
