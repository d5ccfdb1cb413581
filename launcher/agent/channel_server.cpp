#include "launcher/agent/channel_server.h"

#include <sys/socket.h>

#include <array>

#include <nlohmann/json.hpp>

#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "runtime/ipc/descriptor_passing.h"

namespace dtrain::launch {
namespace {

using boost::system::error_code;
using Socket = asio::posix::stream_descriptor;

constexpr std::size_t kLongestMessage = 16 << 20;

UniqueFd listen_for_ranks(const std::string& name) {
  UniqueFd listener = runtime::listen_on_abstract_socket('\0' + name);
  if (!listener) throw_errno("cannot open a socket for the ranks");
  return listener;
}

}  // namespace

struct ChannelServer::Client {
  Socket socket;
  std::optional<int> local_rank;       // once it has said hello
  std::optional<wire::Frames> frames;  // unless it sends lines
  std::string incoming;
  std::string outgoing;
  Lifetime lifetime;
};

ChannelServer::ChannelServer(asio::io_context& io, Callbacks callbacks)
    : io_(io),
      callbacks_(std::move(callbacks)),
      name_("dtrain/" + random_id()),
      acceptor_(io, listen_for_ranks(name_), std::bind_front(&ChannelServer::admit, this)) {}

ChannelServer::~ChannelServer() = default;

void ChannelServer::begin_attempt(int attempt, const std::string& address) {
  attempt_ = attempt;
  address_ = address;
  while (!clients_.empty()) drop(clients_.begin()->first);
}

std::string ChannelServer::variable_for(int attempt, int local_rank) const {
  return strf("{}:{}:{}", attempt, local_rank, name_);
}

void ChannelServer::admit(UniqueFd socket) {
  if (!runtime::is_own_user(socket.get())) return;
  clients_[++last_id_] = std::make_unique<Client>(Client{Socket(io_, socket.release())});
  await_input(last_id_);
}

void ChannelServer::await_input(int id) {
  Client& client = *clients_.at(id);
  client.socket.async_wait(Socket::wait_read, client.lifetime.guard([this, id](const error_code&) {
    receive(id);
    if (clients_.contains(id)) await_input(id);
  }));
}

void ChannelServer::drain() {
  acceptor_.accept_waiting();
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
    std::string_view bytes(block.data(), static_cast<std::size_t>(count));
    if (!client.local_rank && !client.frames && bytes[0] == runtime::kFramedChannel) {
      client.frames.emplace();
      bytes.remove_prefix(1);
    }
    try {
      client.frames ? take_frames(id, bytes) : take_lines(id, bytes);
    } catch (const std::exception&) {
      return drop(id);
    }
  }
}

void ChannelServer::take_frames(int id, std::string_view bytes) {
  Client& client = *clients_.at(id);
  wire::Frames& frames = client.frames.value();
  frames.append(bytes);
  while (const auto frame = clients_.contains(id) ? frames.take(kLongestMessage) : std::nullopt) {
    const auto request = wire::decode<runtime::channel::Request>(frame->message);
    if (client.local_rank) {
      callbacks_.on_request(id, *client.local_rank, request);
    } else if (greet(id, std::get<runtime::channel::Hello>(request))) {
      reply(id, runtime::channel::Welcome{address_});
    }
  }
}

void ChannelServer::take_lines(int id, std::string_view bytes) {
  Client& client = *clients_.at(id);
  const std::size_t end = bytes.rfind('\n') + 1;
  client.incoming += bytes.substr(0, end == 0 ? bytes.size() : end - 1);
  if (end == 0) return;
  for (const std::string& line : split(std::exchange(client.incoming, bytes.substr(end)), '\n')) {
    if (!clients_.contains(id)) return;
    const Json message = parse_shallow(line);
    if (client.local_rank) {
      callbacks_.on_message(id, *client.local_rank, message);
    } else {
      greet(id, {message.at("version"), message.at("attempt"), message.at("local_rank")});
    }
  }
}

bool ChannelServer::greet(int id, const runtime::channel::Hello& hello) {
  clients_.at(id)->local_rank = static_cast<int>(hello.local_rank);
  if (hello.version != runtime::kChannelVersion || hello.attempt != attempt_) drop(id);
  return clients_.contains(id);
}

void ChannelServer::reply(int client, const runtime::channel::Reply& reply) {
  write(client, wire::frame(wire::encode(reply)));
}

void ChannelServer::send(int client, const Json& message) {
  write(client, to_text(message) + '\n');
}

void ChannelServer::write(int id, const std::string& bytes) {
  if (!clients_.contains(id)) return;
  std::string& outgoing = clients_.at(id)->outgoing;
  const bool is_idle = outgoing.empty();
  outgoing += bytes;
  if (is_idle) flush(id);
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
