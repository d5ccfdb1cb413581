#pragma once

#include <thread>

#include "runtime/transfer/shelf.h"

namespace dtrain::runtime {

struct ServerEndpoint {
  CopyEndpoint node;
  std::string key;
};

/// Hands state to other nodes, and takes theirs, on a free port and with a thread for each
/// connection. A node has one for its shelf. The home of a checkpoint folder, which is the node of
/// rank 0, has one for that folder, so that the other nodes need not see it.
class TransferServer {
 public:
  struct Options {
    std::string key;
    std::shared_ptr<Shelf> shelf;
    fs::path folder;
  };

  /// A node that has files to deliver for a save.
  struct Delivery {
    Connection connection;
    int ranks = 0;
  };

  /// Throws std::system_error.
  TransferServer(const ListeningAddress& address, Options options);
  ~TransferServer();
  TransferServer(const TransferServer&) = delete;
  TransferServer& operator=(const TransferServer&) = delete;

  const ServerEndpoint& endpoint() const { return endpoint_; }

  /// Waits for the next node that calls about the save with this ticket. Nothing if `patience` runs
  /// out, or a stop is requested.
  std::optional<Delivery> accept_delivery(std::int64_t ticket, std::chrono::seconds patience,
                                          const std::stop_token& stop);

  /// Turns away whoever calls about this ticket or an earlier one, now or later.
  void close_ticket(std::int64_t ticket);

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;  // connections' threads may outlive the server
  UniqueFd listener_;
  ServerEndpoint endpoint_;
  std::jthread acceptor_;
};

/// Of the calling thread.
double cpu_seconds();

}  // namespace dtrain::runtime
