#pragma once

#include <chrono>
#include <memory>
#include <stop_token>

#include "runtime/checkpoint/reader.h"
#include "runtime/listener.h"

// A checkpoint folder's home is the node of rank 0. Other nodes need not see that folder: they
// deliver their files to a server there, and ranks read from it the bytes that they need.
namespace dtrain::runtime {

/// How to reach a home's server. The token admits a client; it travels only among the job's ranks.
struct ServerEndpoint {
  std::string host;
  std::uint16_t port = 0;
  std::string token;

  Json to_json() const;
  static ServerEndpoint from_json(const Json& fields);

  /// Connects, and opens with `request`.
  Connection call(Json request) const;
};

/// Serves one checkpoint folder on a free port, with a thread for each connection.
class CheckpointServer {
 public:
  /// A node that has files to deliver for a save.
  struct Delivery {
    Connection connection;
    int ranks = 0;
  };

  /// Listens on `address`, or on all if that is empty; clients are told `host`. Throws
  /// std::system_error.
  CheckpointServer(const fs::path& folder, const std::string& address, const std::string& host);
  ~CheckpointServer();
  CheckpointServer(const CheckpointServer&) = delete;
  CheckpointServer& operator=(const CheckpointServer&) = delete;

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
  Listener listener_;
  ServerEndpoint endpoint_;
};

/// The files of one checkpoint, read through its home's server.
class RemoteFiles final : public CheckpointFiles {
 public:
  /// `name` is that of the checkpoint's folder.
  RemoteFiles(const ServerEndpoint& home, const std::string& name);

  void read(const std::string& file, std::uint64_t position, std::span<char> bytes) override;
  std::optional<fs::path> path_of(const std::string& /*file*/) const override { return {}; }

 private:
  Connection connection_;
};

}  // namespace dtrain::runtime
