#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <boost/asio/io_context.hpp>

#include "dtrain/error.h"
#include "dtrain/files.h"

namespace dtrain::store {

/// As a host: every address of this machine, IPv4 and IPv6.
inline constexpr const char* kEveryAddress = "*";

class AddressInUse : public InputError {
 public:
  using InputError::InputError;
};

struct ServerOptions {
  std::string host = "127.0.0.1";  ///< An address or a name. Nothing else is bound.
  std::uint16_t port = 0;          ///< 0 takes a free one.
  /// How long a request may stay half-sent without a further byte.
  std::chrono::milliseconds stall_timeout = std::chrono::seconds(10);
  /// How long a new connection may stay silent. PyTorch's client looks up host names between
  /// connecting and its first byte, so this is generous.
  std::chrono::milliseconds greeting_timeout = std::chrono::seconds(60);
  /// Told why a connection was dropped.
  std::function<void(const std::string&)> log;
  /// Whether the peer on this socket may use the store. Without it, anyone may.
  std::function<bool(int socket)> admits;
  /// A connection that opens with this byte alone is another protocol's, and goes to `on_agent`.
  char agent_magic = '\0';
  std::function<void(UniqueFd socket)> on_agent;
  /// A rank has called MPI_Abort. It must not call back into the server.
  std::function<void(int rank, std::int64_t code)> on_abort = [](int, std::int64_t) {};
};

/// Serves c10d's TCPStore from the thread that runs `io`. Once it knows a job's ranks, it also
/// serves them PMI-1 and Horovod's store, on the same port: a connection's first byte tells which
/// it wants.
class Server {
 public:
  /// Listens at once. Throws InputError if the address cannot be bound.
  Server(boost::asio::io_context& io, ServerOptions options);
  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  std::uint16_t port() const;

  /// "127.0.0.1:29500" or "[::1]:29500".
  std::string address() const;

  /// Drops every key and every client, and goes on listening for an attempt with so many ranks on
  /// each of its nodes.
  void reset(const std::vector<int>& ranks_by_node);

  /// Whether a rank of this attempt has used PMI or Horovod's store.
  bool has_served_mpi_or_horovod() const;

  /// For a rank that has ended: whether it called MPI_Init and not MPI_Finalize, and has peers.
  bool has_deserted_mpi(int rank) const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace dtrain::store
