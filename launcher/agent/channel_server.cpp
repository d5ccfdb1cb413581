#include "launcher/agent/channel_server.h"

#include <sys/socket.h>

#include <array>

#include <nlohmann/json.hpp>

#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "runtime/channel.h"
#include "runtime/connection.h"
#include "runtime/descriptor_passing.h"

namespace dtrain::launch {
namespace {

using boost::system::error_code;
using Socket = asio::local::stream_protocol::socket;

constexpr std::size_t kLongestMessage = 16 << 20;

}  // namespace

struct ChannelServer::Client {
  Socket socket;
  std::optional<int> local_rank;  // once it has said hello
  std::string incoming;
  std::string outgoing;
  Lifetime lifetime;
};

ChannelServer::ChannelServer(asio::io_context& io, Callbacks callbacks)
    : callbacks_(std::move(callbacks)), name_("dtrain/" + random_id()), acceptor_(io), retry_(io) {
  acceptor_ = {io, std::string(1, '\0') + name_, /*reuse_addr=*/false};
  acceptor_.non_blocking(true);
  await_clients();
}

ChannelServer::~ChannelServer() = default;

void ChannelServer::begin_attempt(int attempt, const std::string& address) {
  attempt_ = attempt;
  address_ = address;
  while (!clients_.empty()) drop(clients_.begin()->first);
}

std::string ChannelServer::variable_for(int attempt, int local_rank) const {
  return strf("{}:{}:{}", attempt, local_rank, name_);
}

void ChannelServer::await_clients() {
  acceptor_.async_wait(Socket::wait_read, lifetime_.guard([this](const error_code&) {
    if (accept_waiting()) return await_clients();
    // Descriptors have run out, and some may soon be free again.
    retry_.set_in(std::chrono::milliseconds(100), [this] { await_clients(); });
  }));
}

/// Returns whether none is left waiting.
bool ChannelServer::accept_waiting() {
  while (true) {
    error_code error;
    Socket socket = acceptor_.accept(error);
    if (error) return error == asio::error::would_block;
    if (!runtime::is_own_user(socket.native_handle())) continue;
    clients_[++last_id_] = std::make_unique<Client>(Client{std::move(socket)});
    await_input(last_id_);
  }
}

void ChannelServer::await_input(int id) {
  Client& client = *clients_.at(id);
  client.socket.async_wait(Socket::wait_read, client.lifetime.guard([this, id](const error_code&) {
    receive(id);
    if (clients_.contains(id)) await_input(id);
  }));
}

void ChannelServer::drain() {
  accept_waiting();
  for (auto client = clients_.begin(); client != clients_.end();) {
    const int id = client->first;
    receive(id);
    client = clients_.upper_bound(id);
  }
}

// It takes at most what a socket can hold, so a rank that keeps sending cannot hold up the agent.
void ChannelServer::receive(int id) {
  constexpr int kMostReads = 32;
  std::array<char, 16384> block;
  for (int reads = 0; reads < kMostReads && clients_.contains(id); ++reads) {
    Client& client = *clients_.at(id);
    const ssize_t count =
        ::recv(client.socket.native_handle(), block.data(), block.size(), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (count <= 0 || client.incoming.size() > kLongestMessage) return drop(id);
    const std::string_view fresh(block.data(), static_cast<std::size_t>(count));
    const std::size_t end = fresh.rfind('\n') + 1;
    client.incoming += fresh.substr(0, end == 0 ? fresh.size() : end - 1);
    if (end == 0) continue;
    try {
      for (const std::string& line :
           split(std::exchange(client.incoming, fresh.substr(end)), '\n')) {
        if (clients_.contains(id)) dispatch(id, parse_shallow(line));
      }
    } catch (const std::exception&) {
      return drop(id);
    }
  }
}

void ChannelServer::dispatch(int id, const Json& message) {
  Client& client = *clients_.at(id);
  if (client.local_rank) return callbacks_.on_message(id, *client.local_rank, message);
  if (message.at("version") != runtime::kChannelVersion || message.at("attempt") != attempt_)
    return drop(id);
  client.local_rank = message.at("local_rank").get<int>();
  send(id, {{"type", "welcome"}, {"address", address_}});
}

void ChannelServer::send(int client, const Json& message) {
  if (!clients_.contains(client)) return;
  std::string& outgoing = clients_.at(client)->outgoing;
  const bool is_idle = outgoing.empty();
  outgoing += to_text(message) + '\n';
  if (is_idle) flush(client);
}

void ChannelServer::send_with_descriptor(int client, const Json& message, UniqueFd descriptor) {
  if (!clients_.contains(client)) return;
  send_with_descriptors(clients_.at(client)->socket.native_handle(), to_text(message) + '\n',
                        {&descriptor, 1});
}

int ChannelServer::process_of(int client) const {
  return runtime::peer_process(clients_.at(client)->socket.native_handle());
}

void ChannelServer::flush(int id) {
  Client& client = *clients_.at(id);
  const ssize_t count = ::send(client.socket.native_handle(), client.outgoing.data(),
                               client.outgoing.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  // The reading side reports the end, after whatever the rank still sent.
  if (count < 0 && errno != EAGAIN && errno != EINTR) return client.outgoing.clear();
  client.outgoing.erase(0, static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  if (client.outgoing.empty()) return;
  client.socket.async_wait(Socket::wait_write,
                           client.lifetime.guard([this, id](const error_code&) { flush(id); }));
}

void ChannelServer::drop(int id) {
  if (clients_.erase(id) > 0) callbacks_.on_gone(id);
}

}  // namespace dtrain::launch
