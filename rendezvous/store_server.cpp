#include "rendezvous/store_server.h"

#include <sys/socket.h>

#include <array>
#include <optional>
#include <unordered_map>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>

#include "dtrain/text.h"
#include "rendezvous/horovod_store.h"
#include "rendezvous/pmi.h"
#include "rendezvous/store_state.h"
#include "runtime/ipc/acceptor.h"
#include "runtime/ipc/addresses.h"

namespace dtrain::store {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// With this much of its replies unsent, a client's further requests wait in the kernel.
constexpr std::size_t kMaxUnsentBytes = 1 << 20;

std::string describe(const tcp::endpoint& endpoint) {
  return with_port(replace_all(endpoint.address().to_string(), "::ffff:", ""), endpoint.port());
}

// Every client can reach IPv4, and those that try IPv6 first fall back to it.
UniqueFd listen(const std::string& host, std::uint16_t port) {
  const auto addresses = host == kEveryAddress ? std::vector<std::string>{""} : resolve_host(host);
  if (addresses.empty()) {
    throw InputError(
        strf("the store cannot listen on {}: no such host; give one of this machine's addresses",
             in_quotes(host)));
  }
  try {
    return listen_on(addresses[0], port);
  } catch (const std::system_error& error) {
    const std::string problem =
        strf("the store cannot listen on {}: {}",
             with_port(addresses[0].empty() ? "::" : addresses[0], port), error.code().message());
    if (error.code() == std::errc::address_in_use)
      throw AddressInUse(problem + "; another job may have that port, so choose a different one");
    throw InputError(problem + "; give an address and a port that this machine may use");
  }
}

/// Nearly every reply fits the socket's buffer, and is spared a turn of the event loop. An error
/// shows again when the rest is written.
std::size_t send_now(tcp::socket& socket, std::string_view bytes) {
  const ssize_t sent =
      ::send(socket.native_handle(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  return sent < 0 ? 0 : static_cast<std::size_t>(sent);
}

struct Connection {
  Connection(ClientId client, tcp::socket connected, tcp::endpoint from)
      : id(client),
        socket(std::move(connected)),
        peer(std::move(from)),
        timer(socket.get_executor()) {}

  Session::Stage stage() const { return session ? session->stage() : Session::Stage::kGreeting; }

  ClientId id;
  tcp::socket socket;
  tcp::endpoint peer;
  asio::steady_timer timer;
  std::unique_ptr<Session> session;  // from its admission until its input ends
  std::array<char, 16384> buffer;
  std::string_view undecoded;  // the part of `buffer` not yet handled
  std::string queued;
  std::string writing;
  bool is_admitted = false;
  bool throttled = false;
  bool input_ended = false;
};

using ConnectionPtr = std::shared_ptr<Connection>;

}  // namespace

class Server::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(asio::io_context& io, ServerOptions options)
      : io_(io), options_(std::move(options)), state_(sender()) {
    UniqueFd listener = listen(options_.host, options_.port);
    auto size = static_cast<socklen_t>(endpoint_.capacity());
    ::getsockname(listener.get(), endpoint_.data(), &size);
    // A client must outlast a long partition, which the job's leases deal with.
    const int off = 0;
    ::setsockopt(listener.get(), SOL_SOCKET, SO_KEEPALIVE, &off, sizeof off);
    acceptor_.emplace(
        io, std::move(listener), std::bind_front(&Impl::admit, this),
        [this](const std::string& why) { log("store: cannot accept a connection: " + why); });
  }

  const tcp::endpoint& endpoint() const { return endpoint_; }

  bool has_served_mpi_or_horovod() const {
    return (pmi_ && pmi_->has_been_used()) || (horovod_ && horovod_->has_been_used());
  }

  bool has_deserted_mpi(int rank) const { return pmi_ && pmi_->has_deserted(rank); }

  void reset(const std::vector<int>& ranks_by_node) {
    // One that has said nothing yet may be an agent whose first byte is on its way.
    for (const auto& [id, connection] : std::unordered_map(connections_)) {
      if (connection->is_admitted || !acceptor_) close(connection);
    }
    state_ = State(sender());
    pmi_.emplace(ranks_by_node, sender(), options_.on_abort);
    horovod_.emplace(sender());
  }

  void shut_down() {
    acceptor_.reset();
    reset({});
  }

 private:
  Send sender() {
    return [this](ClientId client, std::string_view reply) {
      const ConnectionPtr& connection = connections_.at(client);
      if (connection->writing.empty()) reply.remove_prefix(send_now(connection->socket, reply));
      connection->queued += reply;
      write(connection);
    };
  }

  void admit(UniqueFd client) {
    error_code error;
    tcp::socket socket(io_);
    socket.assign(endpoint_.protocol(), client.get(), error);
    if (error) return;
    client.release();
    const tcp::endpoint peer = socket.remote_endpoint(error);
    const auto connection = std::make_shared<Connection>(++last_id_, std::move(socket), peer);
    connections_.emplace(connection->id, connection);
    read(connection);
  }

  void read(const ConnectionPtr& connection) {
    if (connection->stage() == Session::Stage::kInsideRequest) {
      expect_bytes(connection, options_.stall_timeout, "a request stayed half-sent");
    } else if (connection->stage() == Session::Stage::kGreeting) {
      expect_bytes(connection, options_.greeting_timeout, "it sent nothing");
    }
    connection->socket.async_read_some(
        asio::buffer(connection->buffer),
        [self = shared_from_this(), connection](error_code error, std::size_t count) {
          if (!connection->socket.is_open()) return;
          connection->timer.expires_at(asio::steady_timer::time_point::max());
          if (error) return self->end_input(connection);
          connection->undecoded = {connection->buffer.data(), count};
          if (connection->is_admitted || self->screen(connection)) self->serve(connection);
        });
  }

  /// Decides on a connection's first bytes whether it is a client of the store.
  bool screen(const ConnectionPtr& connection) {
    if (options_.on_agent && connection->undecoded == std::string_view(&options_.agent_magic, 1)) {
      UniqueFd socket(connection->socket.release());
      close(connection);
      options_.on_agent(std::move(socket));
      return false;
    }
    connection->is_admitted =
        !options_.admits || options_.admits(connection->socket.native_handle());
    if (connection->is_admitted) {
      connection->session = open_session(connection->id, connection->undecoded.front());
    } else {
      drop(connection, "that is not the address of one of the job's nodes");
    }
    return connection->is_admitted;
  }

  // PMI begins with "cmd=", HTTP with a method in capitals, and c10d with a small number.
  std::unique_ptr<Session> open_session(ClientId client, char first_byte) {
    if (pmi_ && first_byte == 'c') return pmi_->open(client);
    if (horovod_ && first_byte >= 'A' && first_byte <= 'Z') return horovod_->open(client);
    return state_.open(client);
  }

  void expect_bytes(const ConnectionPtr& connection, std::chrono::milliseconds within,
                    const char* complaint) {
    connection->timer.expires_after(within);
    connection->timer.async_wait([self = shared_from_this(), connection, complaint](error_code) {
      const bool expired = connection->timer.expiry() <= std::chrono::steady_clock::now();
      if (expired && connection->socket.is_open()) self->drop(connection, complaint);
    });
  }

  void serve(const ConnectionPtr& connection) {
    try {
      while (!connection->undecoded.empty()) {
        connection->throttled = connection->queued.size() > kMaxUnsentBytes;
        if (connection->throttled) return;
        connection->session->receive(connection->undecoded);
        if (connection->stage() == Session::Stage::kOver) return end_input(connection);
      }
    } catch (const ProtocolError& error) {
      return drop(connection, error.what());
    }
    read(connection);
  }

  void write(const ConnectionPtr& connection) {
    if (!connection->writing.empty() || connection->queued.empty()) return;
    connection->writing = std::exchange(connection->queued, {});
    asio::async_write(connection->socket, asio::buffer(connection->writing),
                      [self = shared_from_this(), connection](error_code error, std::size_t) {
                        if (connection->socket.is_open()) self->written(connection, error);
                      });
  }

  void written(const ConnectionPtr& connection, const error_code& error) {
    std::string().swap(connection->writing);
    if (error || (connection->input_ended && connection->queued.empty())) return close(connection);
    write(connection);
    if (connection->throttled) serve(connection);
  }

  void end_input(const ConnectionPtr& connection) {
    const Session::Stage stage = connection->stage();
    if (stage == Session::Stage::kInsideRequest)
      return drop(connection, "it ended inside a request");
    if (stage == Session::Stage::kGreeting) return drop(connection, "it ended without a request");
    connection->session.reset();
    connection->input_ended = true;
    if (connection->writing.empty()) close(connection);
  }

  void drop(const ConnectionPtr& connection, std::string_view reason) {
    log(strf("store: closed the connection from {}: {}", describe(connection->peer), reason));
    close(connection);
  }

  void close(const ConnectionPtr& connection) {
    const ClientId id = connection->id;
    error_code ignored;
    connection->socket.close(ignored);
    connection->timer.cancel();
    connection->session.reset();
    connections_.erase(id);
  }

  // A port scanner must not bury the job's own output.
  void log(const std::string& message) {
    constexpr int kMostPerMinute = 100;
    const auto now = std::chrono::steady_clock::now();
    if (now >= log_window_end_) {
      log_window_end_ = now + std::chrono::minutes(1);
      logged_ = 0;
    }
    if (!options_.log || logged_ == kMostPerMinute) return;
    options_.log(message);
    if (++logged_ == kMostPerMinute)
      options_.log("store: leaving out further such lines for a minute");
  }

  asio::io_context& io_;
  ServerOptions options_;
  std::optional<runtime::Acceptor> acceptor_;
  tcp::endpoint endpoint_;
  State state_;
  std::optional<PmiState> pmi_;
  std::optional<HorovodState> horovod_;
  std::unordered_map<ClientId, ConnectionPtr> connections_;
  ClientId last_id_ = 0;
  std::chrono::steady_clock::time_point log_window_end_;
  int logged_ = 0;
};

Server::Server(asio::io_context& io, ServerOptions options)
    : impl_(std::make_shared<Impl>(io, std::move(options))) {}

Server::~Server() { impl_->shut_down(); }

std::uint16_t Server::port() const { return impl_->endpoint().port(); }
std::string Server::address() const { return describe(impl_->endpoint()); }
void Server::reset(const std::vector<int>& ranks_by_node) { impl_->reset(ranks_by_node); }
bool Server::has_served_mpi_or_horovod() const { return impl_->has_served_mpi_or_horovod(); }
bool Server::has_deserted_mpi(int rank) const { return impl_->has_deserted_mpi(rank); }

}  // namespace dtrain::store
